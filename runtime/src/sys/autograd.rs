//! The autograd state that tch can read but not write.

use torch_sys::C_tensor;

use super::inspect::inspect;
use super::{Status, check};
use crate::error::{Error, ErrorKind, Result};

unsafe extern "C" {
    fn tt_set_gradient(tensor: *const C_tensor, gradient: *const C_tensor) -> Status;
    fn tt_bump_version(tensor: *const C_tensor) -> Status;
}

/// Replaces or removes the gradient of `tensor`.
pub(crate) fn set_gradient(tensor: &tch::Tensor, gradient: Option<&tch::Tensor>) -> Result<()> {
    let none = tch::Tensor::new();
    if let Some(gradient) = gradient {
        // Fused optimizer kernels trust that a gradient is like its tensor.
        let (a, b) = (inspect(tensor)?, inspect(gradient)?);
        if (a.sizes(), a.scalar_type, a.device) != (b.sizes(), b.scalar_type, b.device) {
            let message = "its gradient has another shape, dtype or device than it has";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
    }
    // SAFETY: both pointers are to live tensors.
    check(unsafe { tt_set_gradient(tensor.as_ptr(), gradient.unwrap_or(&none).as_ptr()) })
}

/// Tells autograd that `tensor` was written behind its back, so that a stale graph fails loudly.
pub(crate) fn mark_written(tensor: &tch::Tensor) -> Result<()> {
    // SAFETY: the pointer is to a live tensor.
    check(unsafe { tt_bump_version(tensor.as_ptr()) })
}

/// Runs `body` with gradient recording on or off, and restores the mode even if it panics.
pub(crate) fn recording<T>(on: bool, body: impl FnOnce() -> T) -> T {
    let _restore = tch::no_grad_guard();
    if on { tch::with_grad(body) } else { body() }
}

/// Whether this thread records gradients.
pub(crate) fn is_recording() -> bool {
    // SAFETY: the call only swaps a thread-local flag, and the second puts it back.
    unsafe {
        let recording = torch_sys::at_grad_set_enabled(0);
        torch_sys::at_grad_set_enabled(recording);
        recording != 0
    }
}
