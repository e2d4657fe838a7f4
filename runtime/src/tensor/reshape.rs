//! Giving the same elements another shape.

use super::Tensor;
use super::call::{OrPanic, apply, expect_shape, shape_error};
use super::make::dims;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::shape::length::saturate;
use crate::shape::plan::{Origin, RANK, Refusal, ReshapePlan};
use crate::shape::target::Target;
use crate::shape::text::Text;
use crate::shape::{self, AnyShape, AxisSpec, Dyn, Shape, check};
use crate::sys::inspect::Dims;
use crate::sys::sizes::sizes;

/// How many elements a tensor with these `sizes` has.
#[inline]
pub(super) fn elements(sizes: &[i64]) -> i64 {
    sizes.iter().fold(1, |product, &size| product.saturating_mul(size))
}

/// The plan for reshaping `S` into `R`, unless `R` is `AnyShape`.
const fn plan<S: Shape, R: Shape>(given: u32) -> Option<Result<ReshapePlan, Refusal>> {
    match R::AXES {
        Some(to) => Some(ReshapePlan::new(S::AXES, to, given)),
        None => None,
    }
}

/// The lengths of `R`'s axes, for a list of `count` elements.
pub(super) fn sizes_for<R: Shape>(count: i64) -> Result<Dims> {
    match const { plan::<AnyShape, R>(0) } {
        Some(Err(Refusal::Open(..))) => Err(shape_error(format!(
            "cannot reshape [{count}] into {}: give the lengths of its run-time axes",
            shape::describe(R::AXES)
        ))),
        plan => infer_sizes::<AnyShape, R>(plan.as_ref(), &[count], &[None; RANK]),
    }
}

/// The lengths of `R`'s axes by `plan`, for a tensor with the shape `S` and the sizes `old`.
#[inline]
fn infer_sizes<S: Shape, R: Shape>(
    plan: Option<&Result<ReshapePlan, Refusal>>,
    old: &[i64],
    lengths: &[Option<usize>; RANK],
) -> Result<Dims> {
    let (Some(plan), Some(to)) = (plan, R::AXES) else { return Ok(old.into()) };
    let refuse = |why: String| refuse(old, to, why);
    let plan = plan.as_ref().map_err(|&refusal| refuse(explain(refusal)))?;
    // The plan takes a shape of unknown rank for one axis.
    let flat = [elements(old)];
    let old = if S::AXES.is_some() { old } else { &flat };

    let mut new: Dims = std::iter::repeat_n(1, to.len()).collect();
    for (position, &origin) in plan.origins().iter().enumerate() {
        new[position] = match (origin, lengths[position].map(saturate)) {
            (Origin::Fixed(size), Some(given)) if size != given => {
                return Err(refuse(format!(
                    "an axis of length {size} is given the length {given}"
                )));
            }
            (Origin::Fixed(size), _) | (_, Some(size)) => size,
            (Origin::Kept(position), _) => old[position],
            _ => 1,
        };
    }
    for group in plan.groups() {
        let mut axes = group.new.0..group.new.1;
        let (have, known) =
            (elements(&old[group.old.0..group.old.1]), elements(&new[axes.clone()]));
        match axes.find(|&axis| matches!(plan.origins()[axis], Origin::Fits)) {
            Some(_) if known == 0 && have == 0 => {
                return Err(refuse("with no elements, any length would fit: give each".into()));
            }
            Some(open) if known != 0 && have % known == 0 => new[open] = have / known,
            Some(_) => return Err(refuse(format!("{have} is not a multiple of {known}"))),
            None => {}
        }
    }
    let (count, wanted) = (elements(old), elements(&new));
    if count != wanted {
        return Err(refuse(format!("{count} != {wanted}")));
    }
    // With no elements the totals agree, whatever the lengths are.
    for group in plan.groups().iter().filter(|_| count == 0) {
        let have = elements(&old[group.old.0..group.old.1]);
        let wanted = elements(&new[group.new.0..group.new.1]);
        if have != wanted {
            return Err(refuse(format!("{have} != {wanted}")));
        }
    }
    // A named axis of unchanged length keeps its elements only if as many come before it as did.
    for (position, namesake) in plan.namesakes().iter().enumerate() {
        if let (&Some(was), Some(name)) = (namesake, to[position].name)
            && old[was] == new[position]
            && (old[was] > 1 || lengths[position].is_none())
            && elements(&old[..was]) != elements(&new[..position])
        {
            return Err(refuse(explain(Refusal::Moves(name))));
        }
    }
    Ok(new)
}

#[cold]
fn explain(refusal: Refusal) -> String {
    refusal.explain(Text::new("")).as_str().into()
}

#[cold]
fn refuse(sizes: &[i64], to: &[AxisSpec], why: String) -> Error {
    shape_error(format!("cannot reshape {sizes:?} into {}: {why}", shape::describe(Some(to))))
}

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// The elements with the shape that [`to!`](crate::to!) names: a view if possible, else a copy.
    ///
    /// A named axis that both shapes have keeps its length and its place, and the axes between two
    /// such are merged and split among themselves. There, one run-time axis takes what fits, and any
    /// other needs a length, as in `Heads = n`.
    ///
    /// ```
    /// use typetorch::prelude::*;
    ///
    /// let images: Tensor<shape![Batch, 28, 28], f32, Cpu> = Tensor::zeros_sized([5, 28, 28], Cpu);
    /// assert_eq!(images.reshape(to![Batch, 784]).shape(), [5, 784]);
    /// assert_eq!(images.reshape(to![Dyn, 28]).shape(), [140, 28]);
    /// assert_eq!(images.reshape(to![Batch, Dyn = 4, Dyn]).shape(), [5, 4, 196]);
    /// ```
    #[inline]
    #[track_caller]
    #[doc(alias("view"))]
    pub fn reshape<R: Shape, const GIVEN: u32>(&self, to: Target<S, R, GIVEN>) -> Tensor<R, T, D> {
        let _ = const { check::reshape::<S, R>(GIVEN) };
        if GIVEN == 0 {
            return self.try_reshape().or_panic();
        }
        let (x, plan) = (&self.handle.tch, &const { plan::<S, R>(GIVEN) });
        apply("reshape", &[&self.handle], || {
            Ok(x.f_reshape(&infer_sizes::<S, R>(plan.as_ref(), &sizes(x)?, &to.lengths)?[..])?)
        })
        .or_panic()
    }

    /// As [`reshape`](Self::reshape), for a shape that has a name. Its check runs at `cargo build`, not at
    /// `cargo check`.
    #[inline]
    #[track_caller]
    pub fn reshape_as<R: Shape>(&self) -> Tensor<R, T, D> {
        let _ = const { check::reshape::<S, R>(0) };
        self.try_reshape().or_panic()
    }

    /// As [`reshape`](Self::reshape), checked only at run time, with an error where that panics or
    /// does not compile.
    #[inline]
    pub fn try_reshape<R: Shape>(&self) -> Result<Tensor<R, T, D>> {
        let (x, plan) = (&self.handle.tch, &const { plan::<S, R>(0) });
        apply("reshape", &[&self.handle], || {
            // If libtorch refuses the settled sizes, the longer way says why.
            if let Some(Ok(plan)) = plan
                && let Some(sizes) = plan.static_sizes()
                && let Ok(reshaped) = x.f_reshape(sizes)
            {
                return Ok(reshaped);
            }
            Ok(x.f_reshape(&infer_sizes::<S, R>(plan.as_ref(), &sizes(x)?, &[None; RANK])?[..])?)
        })
    }

    /// The elements with these `sizes`, if they have as many elements and are the shape `R`'s, and
    /// no named axis would change places.
    pub fn reshape_sized<R: Shape>(&self, sizes: impl AsRef<[usize]>) -> Result<Tensor<R, T, D>> {
        let lengths = std::array::from_fn(|axis| sizes.as_ref().get(axis).copied());
        let (x, sizes) = (&self.handle.tch, dims(sizes));
        apply("reshape", &[&self.handle], || {
            expect_shape::<R>(&sizes)?;
            let (own, wanted) = (x.size(), elements(&sizes));
            let count = elements(&own);
            if count != wanted {
                let message = format!("cannot reshape {own:?} into {sizes:?}: {count} != {wanted}");
                return Err(shape_error(message));
            }
            infer_sizes::<S, R>(const { plan::<S, R>(u32::MAX) }.as_ref(), &own, &lengths)?;
            Ok(x.f_reshape(&sizes[..])?)
        })
    }

    /// The elements along one axis: a view if possible, else a copy.
    #[inline]
    #[track_caller]
    pub fn flatten(&self) -> Tensor<(Dyn,), T, D> {
        self.unary("flatten", |x| x.f_reshape(-1))
    }
}
