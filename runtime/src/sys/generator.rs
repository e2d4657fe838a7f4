//! A device's default random generator.

use torch_sys::C_tensor;

use super::{RawDevice, Status, check, new_tensor};
use crate::device::AnyDevice;
use crate::error::Result;

unsafe extern "C" {
    safe fn tt_generator_seed(device: RawDevice, seed: &mut u64) -> Status;
    safe fn tt_generator_set_seed(device: RawDevice, seed: u64) -> Status;
    fn tt_generator_state(device: RawDevice, out: *mut *mut C_tensor) -> Status;
    fn tt_generator_set_state(device: RawDevice, state: *const C_tensor) -> Status;
}

pub(crate) fn seed(device: AnyDevice) -> Result<u64> {
    let mut seed = 0;
    check(tt_generator_seed(RawDevice::new(device)?, &mut seed))?;
    Ok(seed)
}

pub(crate) fn set_seed(device: AnyDevice, seed: u64) -> Result<()> {
    check(tt_generator_set_seed(RawDevice::new(device)?, seed))
}

/// A vector of bytes on the host.
pub(crate) fn state(device: AnyDevice) -> Result<tch::Tensor> {
    let device = RawDevice::new(device)?;
    // SAFETY: the bridge writes a new tensor to `out` unless it fails.
    unsafe { new_tensor(|out| tt_generator_state(device, out)) }
}

pub(crate) fn set_state(device: AnyDevice, state: &tch::Tensor) -> Result<()> {
    // SAFETY: the pointer is to a live tensor, whose dtype, layout and size libtorch checks.
    check(unsafe { tt_generator_set_state(RawDevice::new(device)?, state.as_ptr()) })
}

/// While this lives, a device draws from another seed. Then it goes on where it was.
pub(crate) struct Reseeded {
    device: AnyDevice,
    old_state: tch::Tensor,
}

impl Reseeded {
    pub fn new(device: AnyDevice, seed: u64) -> Result<Self> {
        let reseeded = Self { device, old_state: state(device)? };
        set_seed(device, seed)?;
        Ok(reseeded)
    }
}

impl Drop for Reseeded {
    fn drop(&mut self) {
        // A generator accepts the state that it gave.
        let _ = set_state(self.device, &self.old_state);
    }
}
