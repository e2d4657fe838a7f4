//! Giving the same elements another shape.

use std::marker::PhantomData;

use super::Tensor;
use super::call::{OrPanic, apply, expect_shape, shape_error};
use super::make::dims;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::shape::check::{self, Reshaped};
use crate::shape::plan::{Origin, Plan};
use crate::shape::{self, AxisSpec, Dyn, Shape};
use crate::sys::inspect::Dims;
use crate::sys::sizes::sizes;

/// How many elements a tensor with these `sizes` has.
#[inline]
pub(super) fn elements(sizes: &[i64]) -> i64 {
    sizes.iter().fold(1, |product, &size| product.saturating_mul(size))
}

/// The plan for reshaping `S` into `R`, unless `R` is `AnyShape`.
const fn plan<S: Shape, R: Shape>() -> Option<Plan> {
    match R::AXES {
        Some(to) => Some(Plan::new(S::AXES, to)),
        None => None,
    }
}

/// The lengths of `R`'s axes, for the elements of a tensor with the shape `S` and these `sizes`.
#[inline]
pub(super) fn infer_sizes<S: Shape, R: Shape>(sizes: &[i64]) -> Result<Dims> {
    let (Some(plan), Some(to)) = (&const { plan::<S, R>() }, R::AXES) else {
        return Ok(sizes.into());
    };
    let (mut found, mut open) = ([1; 6], None);
    for (position, &origin) in plan.origins().iter().enumerate() {
        match origin {
            Origin::Fixed(size) => found[position] = size,
            Origin::Kept(old) => found[position] = sizes[old],
            Origin::Fits(spare) => open = Some((position, spare)),
            Origin::Unknown => {
                return Err(refuse(sizes, to, "give the lengths of its run-time axes".into()));
            }
        }
    }
    let (count, mut wanted) = (elements(sizes), elements(&found));
    match open {
        Some((position, spare)) if wanted == 0 => found[position] = spare.map_or(0, |i| sizes[i]),
        Some((position, _)) if count % wanted == 0 => {
            (found[position], wanted) = (count / wanted, count);
        }
        Some(_) => return Err(refuse(sizes, to, format!("{count} is not a multiple of {wanted}"))),
        None => {}
    }
    if wanted != count {
        return Err(refuse(sizes, to, format!("{count} != {wanted}")));
    }
    Ok(Dims::from_buf_and_len(found, to.len()))
}

#[cold]
fn refuse(sizes: &[i64], to: &[AxisSpec], why: String) -> Error {
    shape_error(format!("cannot reshape {sizes:?} into {}: {why}", shape::describe(Some(to))))
}

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// The elements with the shape that [`to!`](crate::to!) names: a view if possible, else a copy.
    ///
    /// A named run-time axis keeps its length. Of the other run-time axes, the last takes what
    /// fits, and those before it keep the lengths of this tensor's others, in order.
    ///
    /// ```
    /// use typetorch::prelude::*;
    ///
    /// let images: Tensor<shape![Batch, 28, 28], f32, Cpu> = Tensor::zeros_sized([5, 28, 28], Cpu);
    /// assert_eq!(images.reshape(to![Batch, 784]).shape(), [5, 784]);
    /// assert_eq!(images.reshape(to![Dyn, 28]).shape(), [140, 28]);
    /// ```
    #[inline]
    #[track_caller]
    pub fn reshape<R: Shape>(&self, _to: PhantomData<Reshaped<S, R>>) -> Tensor<R, T, D> {
        self.try_reshape().or_panic()
    }

    /// As [`reshape`](Self::reshape), for generic axes. Its check runs at `cargo build`, not at
    /// `cargo check`.
    #[inline]
    #[track_caller]
    pub fn reshape_as<R: Shape>(&self) -> Tensor<R, T, D> {
        self.reshape(const { check::reshape(S::AXES, R::AXES) })
    }

    /// As [`reshape`](Self::reshape), checked only at run time, with an error where that panics.
    #[inline]
    pub fn try_reshape<R: Shape>(&self) -> Result<Tensor<R, T, D>> {
        let x = self.as_tch();
        apply("reshape", &[&self.handle], || {
            // If libtorch refuses the settled sizes, the longer way says why.
            if let Some(sizes) = const { plan::<S, R>() }.as_ref().and_then(Plan::settled)
                && let Ok(reshaped) = x.f_reshape(sizes)
            {
                return Ok(reshaped);
            }
            let sizes = infer_sizes::<S, R>(&sizes(x)?)?;
            Ok(x.f_reshape(&sizes[..])?)
        })
    }

    /// The elements with these `sizes`, if they have as many elements and are the shape `R`'s.
    pub fn reshape_sized<R: Shape>(&self, sizes: impl AsRef<[usize]>) -> Result<Tensor<R, T, D>> {
        let (x, sizes) = (self.as_tch(), dims(sizes));
        apply("reshape", &[&self.handle], || {
            expect_shape::<R>(&sizes)?;
            let (own, wanted) = (x.size(), elements(&sizes));
            match elements(&own) {
                count if count == wanted => Ok(x.f_reshape(&sizes[..])?),
                count => Err(shape_error(format!(
                    "cannot reshape {own:?} into {sizes:?}: {count} != {wanted}"
                ))),
            }
        })
    }

    /// The elements along one axis: a view if possible, else a copy.
    #[inline]
    #[track_caller]
    pub fn flatten(&self) -> Tensor<(Dyn,), T, D> {
        self.unary("flatten", |x| x.f_reshape(-1))
    }
}
