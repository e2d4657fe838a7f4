//! Checks on sizes of any magnitude, which the compiler evaluates as constants.
//!
//! `cargo check` evaluates a constant only where it is used as a pattern. The macros here expand to
//! such a pattern, at the caller's line, and yield a token that names what was checked.

use std::marker::PhantomData;

use super::AxisSpec;

/// The target of [`reshape`](crate::Tensor::reshape), written as in [`shape!`](crate::shape!).
///
/// `cargo check` compares the numbers of elements. Where an axis is generic it cannot, and says
/// that the constant depends on a generic parameter: use [`reshape_as`](crate::Tensor::reshape_as).
#[macro_export]
macro_rules! to {
    ($($axes:tt)*) => {{
        struct Reshape<A, B>(A, B);
        impl<A: $crate::Shape, B: $crate::Shape> Reshape<A, B> {
            const OK: ::core::marker::PhantomData<$crate::rules::__private::Reshaped<A, B>> =
                $crate::rules::__private::check_reshape(A::AXES, B::AXES);
        }
        match ::core::marker::PhantomData {
            checked @ Reshape::<_, $crate::shape![$($axes)*]>::OK => checked,
        }
    }};
}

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

/// Fails unless a tensor with the axes `from` can have as many elements as one with `to`.
#[track_caller]
pub const fn reshape<T>(from: Option<&[AxisSpec]>, to: Option<&[AxisSpec]>) -> PhantomData<T> {
    let (Some(from), Some(to)) = (from, to) else { return PhantomData };
    let (have, want) = (fixed_elements(from), fixed_elements(to));
    let (free_from, free_to) = (has_free_axis(from, to), has_free_axis(to, from));
    let text = Text::new("cannot reshape ").axes(from).text(" into ").axes(to).text(": ");
    if !free_from && !free_to && have != want {
        text.number(have).text(" != ").number(want).fail();
    }
    let all_fixed = !has_free_axis(from, &[]);
    if all_fixed && have != 0 && (want == 0 || have % want != 0) {
        text.number(have).text(" is not a multiple of ").number(want).fail();
    }
    PhantomData
}

/// The product of the lengths that are in the type.
pub(super) const fn fixed_elements(axes: &[AxisSpec]) -> i128 {
    match axes {
        [] => 1,
        [AxisSpec { size: Some(size), .. }, rest @ ..] => *size as i128 * fixed_elements(rest),
        [_, rest @ ..] => fixed_elements(rest),
    }
}

/// Whether `axes` has a run-time axis that `other` does not have as often under the same name.
pub(super) const fn has_free_axis(axes: &[AxisSpec], other: &[AxisSpec]) -> bool {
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

const fn count(axes: &[AxisSpec], name: &str) -> usize {
    match axes {
        [] => 0,
        [AxisSpec { name: Some(own), .. }, rest @ ..] => {
            equal(own.as_bytes(), name.as_bytes()) as usize + count(rest, name)
        }
        [_, rest @ ..] => count(rest, name),
    }
}

pub(super) const fn equal(a: &[u8], b: &[u8]) -> bool {
    let mut i = 0;
    while i < a.len() && i < b.len() && a[i] == b[i] {
        i += 1;
    }
    i == a.len() && i == b.len()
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

/// A message built without `format!`, which constants lack. What does not fit is left out.
#[derive(Clone, Copy)]
struct Text {
    bytes: [u8; 512],
    length: usize,
}

impl Text {
    const fn new(text: &str) -> Self {
        Self { bytes: [0; 512], length: 0 }.text(text)
    }

    const fn text(mut self, text: &str) -> Self {
        let free = self.bytes.split_at_mut(self.length).1;
        if let Some((place, _)) = free.split_at_mut_checked(text.len()) {
            place.copy_from_slice(text.as_bytes());
            self.length += text.len();
        }
        self
    }

    const fn number(self, number: i128) -> Self {
        const DIGITS: [&str; 10] = ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"];
        match number {
            ..0 => self.text("-").number(-number),
            0..10 => self.text(DIGITS[number as usize]),
            _ => self.number(number / 10).number(number % 10),
        }
    }

    const fn axes(mut self, axes: &[AxisSpec]) -> Self {
        self = self.text("[");
        let mut i = 0;
        while i < axes.len() {
            self = self.text(if i == 0 { "" } else { ", " });
            self = match axes[i] {
                AxisSpec { name: Some(name), .. } => self.text(name),
                AxisSpec { size: Some(size), .. } => self.number(size as i128),
                _ => self.text("Dyn"),
            };
            i += 1;
        }
        self.text("]")
    }

    #[track_caller]
    const fn fail(self) -> ! {
        match str::from_utf8(self.bytes.split_at(self.length).0) {
            Ok(text) => panic!("{}", text),
            Err(_) => unreachable!(),
        }
    }
}
