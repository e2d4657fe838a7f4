//! Tells autograd that tensors which were made outside it are copies of others.

use std::ffi::{CString, c_char};
use std::panic;

use torch_sys::C_tensor;

use super::{Status, check};
use crate::error::Result;

type Callback = unsafe extern "C" fn(*const *mut C_tensor, usize, *mut C_tensor) -> *mut c_char;

unsafe extern "C" {
    fn tt_link(
        originals: *const *const C_tensor,
        copies: *const *const C_tensor,
        count: usize,
        backward: Callback,
    ) -> Status;
    fn tt_rebind(handle: *mut C_tensor, tensor: *const C_tensor);
}

/// How gradients get back to the originals.
pub(crate) trait Backward {
    /// Each of `gradients` with the device and dtype of `like`.
    fn convert(gradients: Vec<tch::Tensor>, like: &tch::Tensor) -> Result<Vec<tch::Tensor>>;
}

/// For each pair of an original and its copy, a tensor on the copy's elements whose gradient flows to
/// the original. All the originals have one device and dtype.
pub(crate) fn link<'a, B: Backward>(
    pairs: impl Iterator<Item = (&'a tch::Tensor, &'a tch::Tensor)>,
) -> Result<Vec<tch::Tensor>> {
    let pairs = pairs.map(|(original, copy)| Ok((original.as_ptr(), copy.f_detach()?)));
    let (originals, copies): (Vec<_>, Vec<_>) = pairs.collect::<Result<_>>()?;
    let pointers: Vec<_> = copies.iter().map(tch::Tensor::as_ptr).collect();
    // SAFETY: both lists hold that many live tensors.
    check(unsafe {
        tt_link(originals.as_ptr(), pointers.as_ptr(), pointers.len(), backward::<B>)
    })?;
    Ok(copies)
}

/// Rebinds each handle to its converted tensor. Returns null, or a message from `malloc`.
///
/// # Safety
/// `gradients` must point to `count` live tensors that nothing else is using, and `like` to one.
unsafe extern "C" fn backward<B: Backward>(
    gradients: *const *mut C_tensor,
    count: usize,
    like: *mut C_tensor,
) -> *mut c_char {
    // SAFETY: by the caller's guarantee. The message is a C string until it has been copied.
    unsafe {
        let handles = std::slice::from_raw_parts(gradients, count);
        let converted = panic::catch_unwind(|| {
            let gradients =
                handles.iter().map(|&handle| tch::Tensor::clone_from_ptr(handle)).collect();
            B::convert(gradients, &tch::Tensor::clone_from_ptr(like))
                .map_err(|error| error.to_string())
        });
        match converted.unwrap_or_else(|_| Err("copying a gradient back has panicked".into())) {
            Ok(tensors) => handles
                .iter()
                .zip(&tensors)
                .for_each(|(&handle, new)| tt_rebind(handle, new.as_ptr())),
            Err(message) => {
                return libc::strdup(CString::new(message).unwrap_or_default().as_ptr());
            }
        }
    }
    std::ptr::null_mut()
}
