//! The `Tensor` type, and its checked ways to and from tch.

use std::marker::PhantomData;

use crate::device::{AnyDevice, Device, Placement};
use crate::dtype::{self, AnyDType, DType};
use crate::error::{Error, ErrorKind, Result};
use crate::sealed::Token;
use crate::shape::{self, AnyShape, Shape};
use crate::sys::inspect::inspect;

/// A libtorch tensor whose shape `S`, dtype `T` and device `D` are in its type.
///
/// Each may be dynamic instead, and is by default, so a bare `Tensor` can hold anything.
#[must_use]
#[repr(transparent)]
pub struct Tensor<S: Shape = AnyShape, T: DType = AnyDType, D: Device = AnyDevice> {
    pub(crate) handle: Handle,
    marker: PhantomData<fn(&S, &T) -> D>,
}

/// A tensor without its type. tch has no CPU index, so the logical device is kept beside it.
pub(crate) struct Handle {
    pub tch: tch::Tensor,
    pub device: AnyDevice,
}

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// Gives `tch` this type, which the caller knows to be true.
    #[inline]
    pub(crate) fn assume(tch: tch::Tensor, device: AnyDevice) -> Self {
        Self { handle: Handle { tch, device }, marker: PhantomData }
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
        let facts = inspect(&tensor)?;
        if !facts.defined() {
            return Err(Error::new(
                ErrorKind::Invalid,
                "expected a tensor, found an undefined one",
            ));
        }
        if !shape::admits(S::AXES, facts.sizes()) {
            let (expected, found) = (shape::describe(S::AXES), facts.sizes());
            return Err(Error::new(
                ErrorKind::Shape,
                format!("expected shape {expected}, found {found:?}"),
            ));
        }
        let kind = facts.kind()?;
        if let Some(expected) = T::KIND.filter(|&expected| expected != kind) {
            let (expected, found) = (dtype::name(expected), dtype::name(kind));
            return Err(Error::new(
                ErrorKind::DType,
                format!("expected dtype {expected}, found {found}"),
            ));
        }
        let found = facts.device()?;
        if found != device && !(found.is_cpu() && device.is_cpu()) {
            let message =
                format!("expected a tensor on {device}, found one on {found}: move it first");
            return Err(Error::new(ErrorKind::Device, message));
        }
        Ok(Self::assume(tensor, device))
    }

    /// The tch tensor inside, for any operation that tch has.
    pub fn as_tch(&self) -> &tch::Tensor {
        &self.handle.tch
    }

    /// Unwraps the tch tensor.
    pub fn into_tch(self) -> tch::Tensor {
        self.handle.tch
    }

    /// The device that the tensor is on.
    pub fn device(&self) -> D {
        D::assume(self.handle.device, Token)
    }
}
