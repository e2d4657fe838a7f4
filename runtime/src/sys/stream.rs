//! Copies that do not block, and waiting for them. All of it is on the calling thread's current stream.

use std::{ffi::c_void, ptr};

use torch_sys::C_tensor;

use super::{RawDevice, Status, check};
use crate::device::AnyDevice;
use crate::error::Result;

unsafe extern "C" {
    fn tt_queue_copies(
        to: *const *const C_tensor,
        from: *const *const C_tensor,
        count: usize,
    ) -> Status;
    fn tt_event_record(device: RawDevice, out: *mut *mut c_void) -> Status;
    fn tt_event_wait(event: *const c_void) -> Status;
    fn tt_event_free(event: *mut c_void);
}

/// Queues a copy into the first tensor of each pair from the second. libtorch's allocators keep
/// both alive until it is done.
pub(crate) fn queue_copies(pairs: &[(tch::Tensor, tch::Tensor)]) -> Result<()> {
    let (to, from): (Vec<_>, Vec<_>) =
        pairs.iter().map(|(to, from)| (to.as_ptr(), from.as_ptr())).unzip();
    // SAFETY: both lists hold that many pointers to live tensors.
    check(unsafe { tt_queue_copies(to.as_ptr(), from.as_ptr(), pairs.len()) })
}

/// A point in a device's queue of work.
pub(crate) struct Event(*mut c_void);

impl Event {
    /// The point after everything queued so far. Only CUDA has work in flight once a copy has
    /// returned, so on other devices it has passed already.
    pub fn now(device: AnyDevice) -> Result<Self> {
        let mut event = Self(ptr::null_mut());
        if matches!(device, AnyDevice::Cuda(_)) {
            // SAFETY: the bridge writes a new event there unless it fails.
            check(unsafe { tt_event_record(RawDevice::new(device)?, &raw mut event.0) })?;
        }
        Ok(event)
    }

    /// Blocks until the device has passed the point.
    pub fn wait(self) -> Result<()> {
        // SAFETY: a pointer that is not null is to the event that `self` owns.
        if self.0.is_null() { Ok(()) } else { check(unsafe { tt_event_wait(self.0) }) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the pointer is null or owned.
        unsafe { tt_event_free(self.0) }
    }
}
