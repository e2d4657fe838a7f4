//! Checks on sizes of any magnitude, which the compiler evaluates as constants.
//!
//! `cargo check` evaluates a constant only where it is used as a pattern. The macros here expand to
//! such a pattern, at the caller's line, and yield a token that names what was checked.

use std::marker::PhantomData;

use super::plan::ReshapePlan;
use super::spec::{count, fixed_elements, same_name};
use super::text::Text;
use super::{AxisSpec, Shape};

/// An index for [`select`](crate::Tensor::select) that `cargo check` compares with the axis.
#[macro_export]
macro_rules! at {
    ($index:expr) => {{
        struct Select<A, const I: i64>(A);
        impl<A: $crate::Dim, const I: i64> Select<A, I> {
            const OK: ::core::marker::PhantomData<$crate::rules::__private::InRange<A, I>> =
                $crate::rules::__private::check_index(I, A::SPEC);
        }
        match ::core::marker::PhantomData {
            checked @ Select::<_, { $index as i64 }>::OK => checked,
        }
    }};
}

/// The joined length for [`cat_to`](crate::Tensor::cat_to), which `cargo check` adds up.
#[macro_export]
macro_rules! total {
    ($length:expr) => {{
        struct Cat<A, B, const N: usize>(A, B);
        impl<A: $crate::Dim, B: $crate::Dim, const N: usize> Cat<A, B, N> {
            const OK: ::core::marker::PhantomData<$crate::rules::__private::Joined<A, B, N>> =
                $crate::rules::__private::check_total(A::SPEC, B::SPEC, N);
        }
        match ::core::marker::PhantomData {
            checked @ Cat::<_, _, { $length }>::OK => checked,
        }
    }};
}

/// Says that shape `A` may be reshaped to `B`.
pub struct Reshaped<A, B>(A, B);

/// Says that `I` may be an index into the axis `A`.
pub struct InRange<A, const I: i64>(A);

/// Says that the axes `A` and `B` may add up to `N`.
pub struct Joined<A, B, const N: usize>(A, B);

/// Fails unless reshaping `A` into `B` has one meaning, in which the numbers of elements can agree.
/// The bits of `given` mark the axes of `B` whose length the caller gives.
#[track_caller]
pub const fn reshape<A: Shape, B: Shape>(given: u32) -> PhantomData<Reshaped<A, B>> {
    let Some(to) = B::AXES else { return PhantomData };
    let text = Text::new("cannot reshape ").shape(A::AXES).text(" into ").shape(B::AXES).text(": ");
    if let Some(from) = A::AXES {
        let (have, want) = (fixed_elements(from), fixed_elements(to));
        if given == 0 && !has_free_axis(from, to) && !has_free_axis(to, from) && have != want {
            text.number(have).text(" != ").number(want).fail();
        }
        let all_fixed = !has_free_axis(from, &[]);
        if all_fixed && have != 0 && (want == 0 || have % want != 0) {
            text.number(have).text(" is not a multiple of ").number(want).fail();
        }
    }
    match ReshapePlan::new(A::AXES, to, given) {
        Ok(_) => PhantomData,
        Err(refusal) => refusal.explain(text).fail(),
    }
}

/// Why a tensor of shape `A` may not be called `B`, if that would put one of its names on another
/// of its axes.
pub(crate) const fn misplaced_name<A: Shape, B: Shape>() -> Option<Text> {
    let (Some(from), Some(to)) = (A::AXES, B::AXES) else { return None };
    let mut i = 0;
    while i < from.len() && from.len() == to.len() {
        if let Some(name) = from[i].name
            && !same_name(from[i], to[i])
        {
            let mut j = 0;
            while j < to.len() {
                if same_name(from[i], to[j]) && !same_name(from[j], to[j]) {
                    let text = Text::new("cannot relabel ").shape(A::AXES).text(" as ");
                    return Some(text.shape(B::AXES).text(": the name `").text(name).text(
                        "` would go to another axis: move an axis with `transpose` or `permute`",
                    ));
                }
                j += 1;
            }
        }
        i += 1;
    }
    None
}

/// Whether `axes` has a run-time axis that `other` does not have as often under the same name.
const fn has_free_axis(axes: &[AxisSpec], other: &[AxisSpec]) -> bool {
    let mut i = 0;
    while i < axes.len() {
        match axes[i] {
            AxisSpec { size: Some(_), .. } => {}
            AxisSpec { name: Some(name), .. } if count(axes, name) <= count(other, name) => {}
            _ => return true,
        }
        i += 1;
    }
    false
}

/// Fails if `index`, which may count from the end, is outside `axis`.
#[track_caller]
pub const fn index<T>(index: i64, axis: AxisSpec) -> PhantomData<T> {
    if let Some(size) = axis.size {
        let (index, size) = (index as i128, size as i128);
        if index < -size || index >= size {
            let text = Text::new("index ").number(index);
            text.text(" is out of range for an axis of length ").number(size).fail();
        }
    }
    PhantomData
}

/// Fails unless the axes `a` and `b` can add up to `total`.
#[track_caller]
pub const fn total<T>(a: AxisSpec, b: AxisSpec, total: usize) -> PhantomData<T> {
    if let (Some(a), Some(b)) = (a.size, b.size) {
        let (a, b, total) = (a as i128, b as i128, total as i128);
        if a + b != total {
            let text = Text::new("cannot concatenate: ").number(a).text(" + ").number(b);
            text.text(" is ").number(a + b).text(", not ").number(total).fail();
        }
    }
    PhantomData
}

/// Fails if `axis` is shorter than `length`.
#[track_caller]
pub(crate) const fn length(length: usize, axis: AxisSpec) {
    if let Some(size) = axis.size
        && length > size
    {
        let text = Text::new("cannot take ").number(length as i128);
        text.text(" from an axis of length ").number(size as i128).fail();
    }
}

/// Fails unless `axis` can be `count` pieces like `piece`.
#[track_caller]
pub(crate) const fn pieces(count: usize, piece: AxisSpec, axis: AxisSpec) {
    if let (Some(piece), Some(size)) = (piece.size, axis.size)
        && count * piece != size
    {
        let text = Text::new("cannot split an axis of length ").number(size as i128).text(" into ");
        text.number(count as i128).text(" pieces of ").number(piece as i128).fail();
    }
}

/// Fails if two of `positions`, which may count from the end, are one axis.
#[track_caller]
pub(crate) const fn permutation(positions: &[i64]) {
    let (mut seen, mut i) = (0_u8, 0);
    while i < positions.len() {
        let position = positions[i].rem_euclid(positions.len() as i64);
        if seen & (1 << position) != 0 {
            Text::new("cannot permute: axis ")
                .number(position as i128)
                .text(" is listed twice")
                .fail();
        }
        seen |= 1 << position;
        i += 1;
    }
}
