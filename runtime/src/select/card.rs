//! The calling thread's current card.

use crate::device::{AnyDevice, Device};
use crate::error::Result;
use crate::sys::{backend, stream};

/// Makes `device` the calling thread's current card, as `torch.cuda.set_device` does. It does
/// nothing for a device that is no card, and is an error for a missing one.
///
/// typetorch names a card in every call. This is for code that does not, such as a TorchScript
/// module or a C++ extension that says `"cuda"`, and would otherwise start a context on card 0.
#[doc(alias("set_device"))]
pub fn set_current_card(device: impl Device) -> Result<()> {
    backend::require(device.to_any())?;
    device.to_any().card().map_or(Ok(()), stream::set_current_card)
}

/// The calling thread's current card, which is `cuda:0` until it is set. `None` if there is no card.
#[doc(alias("current_device"))]
pub fn current_card() -> Option<AnyDevice> {
    let card = backend::require(AnyDevice::Cuda(0)).and_then(|()| stream::current_card());
    card.ok().map(AnyDevice::Cuda)
}
