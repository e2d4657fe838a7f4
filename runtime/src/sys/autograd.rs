//! The autograd state that tch cannot write, or cannot read safely.

use std::ffi::c_void;

use torch_sys::C_tensor;

use super::inspect::{TensorMeta, inspect};
use super::{Status, check, lists, new_tensor};
use crate::error::{Error, ErrorKind, Result};

unsafe extern "C" {
    fn tt_gradient(tensor: *const C_tensor, out: *mut *mut C_tensor) -> Status;
    fn tt_set_gradient(tensor: *const C_tensor, gradient: *const C_tensor) -> Status;
    fn tt_bump_version(tensor: *const C_tensor) -> Status;
    safe fn tt_enter_inference_mode(on: bool) -> *mut c_void;
    fn tt_leave_inference_mode(mode: *mut c_void);
}

/// The gradient of `tensor`, which `meta` describes. Unlike tch's `grad`, it is safe while another
/// thread runs a backward pass. A sparse one is a snapshot.
pub(crate) fn gradient(tensor: &tch::Tensor, meta: &TensorMeta<'_>) -> Result<Option<tch::Tensor>> {
    if !meta.has_gradient {
        return Ok(None);
    }
    // SAFETY: the tensor is live, and the bridge writes a new one to `out` unless it fails.
    let gradient = unsafe { new_tensor(|out| tt_gradient(tensor.as_ptr(), out)) }?;
    Ok(gradient.defined().then_some(gradient))
}

/// Discards the gradient of `tensor`, and all that is noted about it.
pub(crate) fn clear_gradient(tensor: &tch::Tensor) -> Result<()> {
    let meta = inspect(tensor)?;
    meta.note().inspect(|note| note.set_cleared());
    if meta.has_gradient { set_gradient(tensor, None) } else { Ok(()) }
}

/// Replaces or removes the gradient of `tensor`.
pub(crate) fn set_gradient(tensor: &tch::Tensor, gradient: Option<&tch::Tensor>) -> Result<()> {
    if let Some(gradient) = gradient {
        // Fused optimizer kernels trust that a gradient is like its tensor.
        let (a, b) = (inspect(tensor)?, inspect(gradient)?);
        if (a.sizes(), a.scalar_type, a.device) != (b.sizes(), b.scalar_type, b.device) {
            let message = "its gradient has another shape, dtype or device than it has";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
    }
    let gradient = gradient.map_or(std::ptr::null(), tch::Tensor::as_ptr);
    // SAFETY: the pointers are to live tensors, or the second is null.
    check(unsafe { tt_set_gradient(tensor.as_ptr(), gradient) })
}

/// Multiplies by `factor` the gradients that [`gradient`] gave for these tensors.
pub(crate) fn scale_gradients(all: &[(&tch::Tensor, tch::Tensor)], factor: f64) -> Result<()> {
    lists::scale(&Vec::from_iter(all.iter().map(|(_, gradient)| gradient)), factor)?;
    let mut snapshots = all.iter().filter(|(_, gradient)| gradient.is_sparse());
    snapshots.try_for_each(|(tensor, gradient)| set_gradient(tensor, Some(gradient)))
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

/// While this lives, its thread is in libtorch's inference mode.
pub(crate) struct InferenceMode(*mut c_void);

impl InferenceMode {
    pub fn enter() -> Self {
        Self(tt_enter_inference_mode(true))
    }
}

/// Runs `body` outside inference mode, so that the tensors that it makes count their writes.
pub(crate) fn with_versions<T>(body: impl FnOnce() -> T) -> T {
    let records = is_recording();
    let _outside = InferenceMode(tt_enter_inference_mode(false));
    recording(records, body)
}

impl Drop for InferenceMode {
    fn drop(&mut self) {
        // SAFETY: the pointer comes from the bridge, on this thread, and is freed only here.
        unsafe { tt_leave_inference_mode(self.0) }
    }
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
