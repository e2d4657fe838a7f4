//! A mark on raw tensors that were frozen, which nothing else tells from buffers.

use torch_sys::C_tensor;

use super::{Status, check};
use crate::error::Result;

unsafe extern "C" {
    fn tt_mark_frozen(tensor: *const C_tensor) -> Status;
    fn tt_was_frozen(tensor: *const C_tensor, marked: *mut bool) -> Status;
}

/// Marks `tensor`, for all its handles.
pub(crate) fn mark(tensor: &tch::Tensor) -> Result<()> {
    // SAFETY: the pointer is to a live tensor.
    check(unsafe { tt_mark_frozen(tensor.as_ptr()) })
}

pub(crate) fn is_marked(tensor: &tch::Tensor) -> Result<bool> {
    let mut marked = false;
    // SAFETY: the pointers are to a live tensor and a `bool`.
    check(unsafe { tt_was_frozen(tensor.as_ptr(), &raw mut marked) })?;
    Ok(marked)
}
