//! Copies between devices of single tensors with any strides.
//!
//! libtorch first rearranges such a tensor on the card. Where there is no room for that, the whole
//! stretch of storage that it lies in crosses instead, and the host rearranges it.

use tch::{Device, Kind};

use super::overlap::View;
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::inspect::inspect;

/// A copy of `tensor` on `device`. Autograd records it.
pub(super) fn copy_to(tensor: &tch::Tensor, device: AnyDevice, kind: Kind) -> Result<tch::Tensor> {
    let copy = |tensor: &tch::Tensor| Ok(tensor.f_to_device_(device.into(), kind, false, true)?);
    match copy(tensor) {
        Err(error) if host_can_help(&error, tensor, device.into())? => copy(&on_host(tensor)?),
        copied => copied,
    }
}

/// Copies `from` into `to`, which has its shape. Autograd records it.
pub(super) fn copy_into(to: &mut tch::Tensor, from: &tch::Tensor) -> Result<()> {
    let Err(error) = to.f_copy_(from).map_err(Error::from) else { return Ok(()) };
    if host_can_help(&error, from, to.device())? {
        copy_into(to, &on_host(from)?)
    } else if host_can_help(&error, to, from.device())? {
        let mut on_card = stretch(to)?;
        let copy = on_card.f_to(Device::Cpu)?;
        laid_like(&copy, to)?.f_copy_(from)?;
        Ok(on_card.f_copy_(&copy)?)
    } else {
        Err(error)
    }
}

/// Whether `error`, from a copy between `tensor` and `other`, may be for lack of room on its card.
fn host_can_help(error: &Error, tensor: &tch::Tensor, other: Device) -> Result<bool> {
    let own = tensor.device();
    let crossing = own.is_cuda() && own != other;
    Ok(error.kind() == ErrorKind::OutOfMemory && crossing && inspect(tensor)?.strided)
}

/// From the first element of `tensor` to its last, gaps included, as a vector.
fn stretch(tensor: &tch::Tensor) -> Result<tch::Tensor> {
    let extent = View::of(&inspect(tensor)?, 1).extent();
    Ok(tensor.f_as_strided([extent.end - extent.start], [1], extent.start)?)
}

fn laid_like(stretch: &tch::Tensor, tensor: &tch::Tensor) -> Result<tch::Tensor> {
    let meta = inspect(tensor)?;
    Ok(stretch.f_as_strided(meta.sizes(), meta.strides(), 0)?)
}

fn on_host(tensor: &tch::Tensor) -> Result<tch::Tensor> {
    laid_like(&stretch(tensor)?.f_to(Device::Cpu)?, tensor)
}
