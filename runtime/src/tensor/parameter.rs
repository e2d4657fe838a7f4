//! The trainable leaf.

use std::{fmt, ops::Deref};

use crate::device::{AnyDevice, Device};
use crate::dtype::{AnyDType, DType};
use crate::shape::{AnyShape, Shape};
use crate::tensor::Tensor;

/// A tensor that training updates. It dereferences to its [`Tensor`].
///
/// It is not `Clone`, which could only tie or untie weights unseen. Use [`tied`](Self::tied) for a
/// second handle, `to_device` for an independent copy, and [`value_on`](Self::value_on) to use it
/// on another device in a forward pass.
///
/// ```
/// use typetorch::prelude::*;
///
/// let weight = Parameter::<S1<3>, f32, Cpu>::normal(0.02, Cpu);
/// (&weight * 2.0).sum().backward();
/// assert_eq!(weight.grad().unwrap().to_array(), [2.0; 3]);
/// ```
///
/// # Panics
/// Its operations fail as those of a [`Tensor`] do.
#[must_use]
#[repr(transparent)]
pub struct Parameter<S: Shape = AnyShape, T: DType = AnyDType, D: Device = AnyDevice>
where
    D::DoesNotSupport<T>: Sized,
{
    pub(crate) tensor: Tensor<S, T, D>,
}

impl<S: Shape, T: DType, D: Device> Parameter<S, T, D> {
    /// Makes `tensor` a parameter, without copying it and without its history.
    ///
    /// An integer or `bool` parameter has no gradient, so it is frozen.
    pub fn new(tensor: Tensor<S, T, D>) -> Self {
        let leaf = tensor.handle.tch.detach();
        let leaf = leaf.set_requires_grad(leaf.is_floating_point() || leaf.is_complex());
        Self { tensor: Tensor::assume(leaf, tensor.handle.device) }
    }

    /// A second handle on this parameter. The two stay one through moves, casts and checkpoints.
    #[doc(alias("tie_weights", "shallow_clone"))]
    pub fn tied(&self) -> Self {
        Self { tensor: Tensor::assume(self.handle.tch.shallow_clone(), self.tensor.handle.device) }
    }

    /// Whether training leaves this parameter as it is.
    pub fn is_frozen(&self) -> bool {
        !self.handle.tch.requires_grad()
    }

    /// The values in the dtype `U`, for a forward pass, as [`Tensor::cast`] gives them.
    #[track_caller]
    pub fn cast<U: DType>(&self) -> Tensor<S, U, D> {
        self.tensor.cast()
    }

    /// The device that the parameter is on.
    pub fn device(&self) -> D {
        self.tensor.device()
    }
}

impl<S: Shape, T: DType, D: Device> Deref for Parameter<S, T, D> {
    type Target = Tensor<S, T, D>;

    fn deref(&self) -> &Self::Target {
        &self.tensor
    }
}

impl<S: Shape, T: DType, D: Device> fmt::Debug for Parameter<S, T, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Parameter").field(&self.tensor).finish()
    }
}
