//! The `Tensor` type, and its checked ways to and from tch.

use std::marker::PhantomData;

use super::call::{OrPanic, expect_shape, run, shape_error};
use crate::deferred;
use crate::device::{AnyDevice, Device, Placement};
use crate::dtype::{self, AnyDType, DType};
use crate::error::{Error, ErrorKind, Result};
use crate::sealed::Token;
use crate::shape::locate::Has;
use crate::shape::{AnyShape, Shape};
use crate::sys::inspect::inspect;
use crate::sys::sizes::sizes;

/// A libtorch tensor whose shape `S`, dtype `T` and device `D` are in its type.
///
/// Each may be dynamic instead, and is by default, so a bare `Tensor` can hold anything.
///
/// ```
/// use typetorch::prelude::*;
///
/// let x = Tensor::<shape![Batch, 3], f32, _>::ones_sized([8, 3], Cpu);
/// let y: Tensor<shape![Batch, 2], f32, Cpu> = x.matmul(&Tensor::<S2<3, 2>, f32, _>::ones(Cpu));
/// assert_eq!(y.sum().item(), 48.0);
/// ```
///
/// # Panics
/// A mistake that the types show does not compile. Any other, such as dynamic sizes that disagree, panics
/// at your line with the operands' shapes. The `try_` methods return the error instead.
#[must_use]
#[repr(transparent)]
pub struct Tensor<S: Shape = AnyShape, T: DType = AnyDType, D: Device = AnyDevice>
where
    D::DoesNotSupport<T>: Sized,
{
    pub(crate) handle: Handle,
    marker: PhantomData<fn(&S, &T) -> D>,
}

/// A tensor without its type. tch has no CPU index, so the logical device is kept beside it.
pub(crate) struct Handle {
    pub tch: tch::Tensor,
    pub device: AnyDevice,
    /// It stands for a model's field, so `+=` must write its elements, and not replace it.
    pub is_field: bool,
}

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// Gives `tch` this type, which the caller knows to be true.
    #[inline]
    pub(crate) fn assume(tch: tch::Tensor, device: AnyDevice) -> Self {
        Self { handle: Handle { tch, device, is_field: false }, marker: PhantomData }
    }

    /// Wraps a tch tensor, without copying, if its shape, dtype and device are this type's.
    ///
    /// A tensor on the CPU agrees with every logical CPU device.
    pub fn from_tch(tensor: tch::Tensor) -> Result<Self> {
        let device = match D::PLACEMENT {
            Placement::Fixed(device) => device,
            Placement::Dynamic => inspect(&tensor)?.device()?,
            Placement::Scoped => {
                let message = "only a replica's own device value names it: use `from_tch_on`";
                return Err(Error::new(ErrorKind::Device, message));
            }
        };
        Self::from_tch_on(tensor, D::assume(device, Token))
    }

    /// As [`from_tch`](Self::from_tch), for a tensor that must already be on `device`.
    pub fn from_tch_on(tensor: tch::Tensor, device: D) -> Result<Self> {
        let device = device.to_any().check_index()?;
        let meta = inspect(&tensor)?;
        if !meta.defined() {
            return Err(Error::new(
                ErrorKind::Invalid,
                "expected a tensor, found an undefined one",
            ));
        }
        expect_shape::<S>(meta.sizes())?;
        let kind = meta.kind()?;
        if let Some(expected) = T::KIND.filter(|&expected| expected != kind) {
            let (expected, found) = (dtype::name(expected), dtype::name(kind));
            return Err(Error::new(
                ErrorKind::DType,
                format!("expected dtype {expected}, found {found}"),
            ));
        }
        let found = meta.device()?;
        if found != device && !(found.is_cpu() && device.is_cpu()) {
            let message =
                format!("expected a tensor on {device}, found one on {found}: move it first");
            return Err(Error::between(device, found, message));
        }
        Ok(Self::assume(tensor, device))
    }

    /// The tch tensor inside, for any operation that tch has.
    pub fn as_tch(&self) -> &tch::Tensor {
        deferred::before_use(&self.handle.tch);
        &self.handle.tch
    }

    /// Unwraps the tch tensor.
    pub fn into_tch(self) -> tch::Tensor {
        deferred::before_use(&self.handle.tch);
        self.handle.tch
    }

    /// The device that the tensor is on.
    pub fn device(&self) -> D {
        D::assume(self.handle.device, Token)
    }

    /// The length of each axis.
    pub fn shape(&self) -> Vec<usize> {
        self.handle.tch.size().into_iter().map(|size| size as usize).collect()
    }

    /// The length of one axis: `x.size(Batch)` or `x.size(At::<0>)`.
    #[track_caller]
    pub fn size<A, const K: i64>(&self, _axis: A) -> usize
    where
        S: Has<A, K>,
    {
        run("size", &[&self.handle], || self.handle.length(K)).or_panic() as usize
    }

    /// The number of axes.
    pub fn dim(&self) -> usize {
        self.handle.tch.dim()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.handle.tch.numel()
    }

    /// The dtype, as tch names it.
    #[doc(alias("kind"))]
    pub fn dtype(&self) -> tch::Kind {
        self.handle.tch.kind()
    }
}

/// A copy of the elements, as PyTorch's `clone()` is. Gradients flow back to the original.
impl<S: Shape, T: DType, D: Device> Clone for Tensor<S, T, D> {
    #[track_caller]
    fn clone(&self) -> Self {
        self.unary("clone", |x| x.f_to_dtype(x.f_kind()?, false, true))
    }
}

impl Handle {
    /// The length of the axis at `position`, which may count from the end.
    #[inline]
    pub(super) fn length(&self, position: i64) -> Result<i64> {
        let sizes = sizes(&self.tch)?;
        let index = if position < 0 { position + sizes.len() as i64 } else { position };
        sizes.get(index as usize).copied().ok_or_else(|| {
            shape_error(format!("shape `{sizes:?}` has no axis at position {position}"))
        })
    }
}
