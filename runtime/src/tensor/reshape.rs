//! Giving the same elements another shape.

use std::marker::PhantomData;

use super::Tensor;
use super::call::{OrPanic, apply, expect_shape, shape_error};
use super::make::dims;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::shape::check::{self, Reshaped};
use crate::shape::length::saturate;
use crate::shape::{self, AxisSpec, Dyn, Shape};
use crate::sys::inspect::{Dims, inspect};

/// Marks a length that is still to be found.
const UNKNOWN: i64 = -1;

/// How many elements a tensor with these `sizes` has.
pub(super) fn elements(sizes: &[i64]) -> i64 {
    sizes.iter().fold(1, |product, &size| product.saturating_mul(size))
}

/// The lengths of the axes `to`, for the elements of a tensor with the axes `from` and `sizes`.
///
/// A named run-time axis keeps the length that it has in `from`. Of the other run-time axes, the
/// last takes what fits, and those before it take the lengths of `from`'s others, in order.
pub(super) fn infer_sizes(
    from: Option<&[AxisSpec]>,
    sizes: &[i64],
    to: Option<&[AxisSpec]>,
) -> Result<Dims> {
    let Some(to) = to else { return Ok(sizes.into()) };
    let mut spare: smallvec::SmallVec<[_; 6]> = (from.unwrap_or_default().iter().zip(sizes))
        .filter(|(axis, _)| axis.size.is_none())
        .map(|(axis, &size)| (axis.name, size))
        .collect();
    let mut found: Dims = (to.iter())
        .map(|axis| {
            axis.size.map(saturate).unwrap_or_else(|| {
                let same = spare.iter().position(|&(name, _)| name.is_some() && name == axis.name);
                same.map_or(UNKNOWN, |position| spare.remove(position).1)
            })
        })
        .collect();

    let mut spare = spare.into_iter().map(|(_, size)| size);
    let count = elements(sizes);
    while let Some(position) = found.iter().position(|&size| size == UNKNOWN) {
        let others = found.iter().filter(|&&size| size != UNKNOWN);
        let known = others.fold(1_i64, |product, &size| product.saturating_mul(size));
        let is_last = !found[position + 1..].contains(&UNKNOWN);
        found[position] = match spare.next() {
            _ if is_last && known != 0 && count % known == 0 => count / known,
            _ if is_last && known != 0 => {
                return Err(refuse(sizes, to, format!("{count} is not a multiple of {known}")));
            }
            Some(size) => size,
            None if is_last => 0,
            None => return Err(refuse(sizes, to, "give the lengths of its run-time axes".into())),
        };
    }
    match elements(&found) {
        wanted if wanted == count => Ok(found),
        wanted => Err(refuse(sizes, to, format!("{count} != {wanted}"))),
    }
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
            if let Some(sizes) = const { check::settled_sizes(S::AXES, R::AXES) } {
                return Ok(x.f_reshape(&sizes[..R::AXES.map_or(0, <[_]>::len)])?);
            }
            let sizes = infer_sizes(S::AXES, inspect(x)?.sizes(), R::AXES)?;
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
