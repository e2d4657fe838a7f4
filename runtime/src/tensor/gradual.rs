//! Changing what a tensor's type says, and changing its dtype.

use super::Tensor;
use super::call::{run, shape_error};
use crate::device::{Device, Placement};
use crate::dtype::{AnyDType, DType};
use crate::error::{Error, ErrorKind, Result};
use crate::sealed::Token;
use crate::shape::same::Relabel;
use crate::shape::{AnyShape, Shape, check};

/// Fails if calling a tensor of shape `S` an `R` would move a name to another axis.
fn names_stay<S: Shape, R: Shape>() -> Result<()> {
    let refusal = &const { check::misplaced_name::<S, R>() };
    refusal.as_ref().map_or(Ok(()), |refusal| Err(shape_error(refusal.as_str().into())))
}

/// All of these but the casts give a second handle on the same elements, and copy nothing.
impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// A second handle, of a type that the caller knows to be true.
    pub(crate) fn alias<R: Shape, U: DType, E: Device>(&self) -> Tensor<R, U, E> {
        Tensor::assume(self.handle.tch.shallow_clone(), self.handle.device)
    }

    /// This tensor with its shape, dtype and device all left to run time.
    pub fn erase(&self) -> Tensor {
        self.alias()
    }

    /// This tensor with its shape left to run time.
    pub fn erase_shape(&self) -> Tensor<AnyShape, T, D> {
        self.alias()
    }

    /// This tensor with its dtype left to run time.
    pub fn erase_dtype(&self) -> Tensor<S, AnyDType, D> {
        self.alias()
    }

    /// This tensor with other names on its axes, or with some lengths left to run time.
    ///
    /// It turns `Rgb` into `Const<3>` and back, `Const<1>` into `One` and back, and any axis into
    /// `Dyn` or `Batch`. Moving a name from one axis to another is refused at `cargo build`.
    pub fn relabel<R: Shape>(&self) -> Tensor<R, T, D>
    where
        S: Relabel<R>,
    {
        const {
            if let Some(refusal) = check::misplaced_name::<S, R>() {
                refusal.fail();
            }
        }
        self.alias()
    }

    /// This tensor with the shape `R`, if it has it.
    pub fn narrow_shape<R: Shape>(&self) -> Result<Tensor<R, T, D>> {
        names_stay::<S, R>()?;
        Tensor::from_tch_on(self.handle.tch.shallow_clone(), self.device())
    }

    /// This tensor with the dtype `U`, if it has it.
    pub fn narrow_dtype<U: DType>(&self) -> Result<Tensor<S, U, D>> {
        Tensor::from_tch_on(self.handle.tch.shallow_clone(), self.device())
    }

    /// This tensor with the shape `R`, the dtype `U` and the device `E`, if it has them.
    pub fn narrow_type<R: Shape, U: DType, E: Device>(&self) -> Result<Tensor<R, U, E>> {
        names_stay::<S, R>()?;
        let found = self.handle.device;
        let refusal = match E::PLACEMENT {
            Placement::Fixed(expected) if expected != found => {
                let message =
                    format!("expected a tensor on {expected}, found one on {found}: move it first");
                return Err(Error::between(expected, found, message));
            }
            Placement::Scoped => {
                "only a replica's own device value names it: move the tensor \
                                  there, or use `narrow_shape` and `narrow_dtype`"
            }
            _ => {
                return Tensor::from_tch_on(
                    self.handle.tch.shallow_clone(),
                    E::assume(found, Token),
                );
            }
        };
        Err(Error::new(ErrorKind::Device, refusal))
    }

    /// Applies any fallible tch operation, and checks that its result has the type asked for.
    ///
    /// ```
    /// use typetorch::prelude::*;
    ///
    /// let x = Tensor::from_array([1_i64, 2, 3], CpuN::<1>);
    /// let flipped: Tensor<S1<3>, i64, CpuN<1>> = x.map_tch(|x| x.f_flip(0))?;
    /// assert_eq!(flipped.to_array(), [3, 2, 1]);
    /// # Ok::<(), typetorch::Error>(())
    /// ```
    pub fn map_tch<R: Shape, U: DType>(
        &self,
        op: impl FnOnce(&tch::Tensor) -> Result<tch::Tensor, tch::TchError>,
    ) -> Result<Tensor<R, U, D>> {
        run("map_tch", &[&self.handle], || Tensor::from_tch_on(op(self.as_tch())?, self.device()))
    }

    /// The elements with the dtype `U`, for use in a forward pass. It copies only if it converts.
    #[inline]
    #[track_caller]
    #[doc(alias("to_kind", "type_as"))]
    pub fn cast<U: DType>(&self) -> Tensor<S, U, D> {
        self.unary("cast", |x| x.f_to_kind(U::KIND.map_or_else(|| x.f_kind(), Ok)?))
    }

    /// As [`cast`](Self::cast), to the dtype that `other` has, also if only run time knows it.
    #[track_caller]
    pub fn cast_like<R: Shape, U: DType, E: Device>(
        &self,
        other: &Tensor<R, U, E>,
    ) -> Tensor<S, U, D> {
        self.unary("cast_like", |x| x.f_to_kind(other.as_tch().f_kind()?))
    }
}
