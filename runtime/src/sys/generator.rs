//! A device's default random generator.

use torch_sys::C_tensor;

use super::{RawDevice, Status, check, new_tensor};
use crate::device::AnyDevice;
use crate::error::Result;

unsafe extern "C" {
    fn tt_generator_reseed(device: RawDevice, seed: u64, old_state: *mut *mut C_tensor) -> Status;
    fn tt_generator_restore(device: RawDevice, state: *const C_tensor) -> Status;
}

/// While this lives, a device draws from another seed. Then it goes on where it was.
pub(crate) struct Reseeded {
    device: RawDevice,
    old_state: tch::Tensor,
}

impl Reseeded {
    pub fn new(device: AnyDevice, seed: u64) -> Result<Self> {
        let device = RawDevice::new(device)?;
        // SAFETY: the bridge writes a new tensor to `out` unless it fails.
        let old_state = unsafe { new_tensor(|out| tt_generator_reseed(device, seed, out)) }?;
        Ok(Self { device, old_state })
    }
}

impl Drop for Reseeded {
    fn drop(&mut self) {
        // SAFETY: the pointer is to a live tensor. A generator accepts the state that it gave.
        let _ = check(unsafe { tt_generator_restore(self.device, self.old_state.as_ptr()) });
    }
}
