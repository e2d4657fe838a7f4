//! A tensor's sizes alone, for operations so quick that reading all of its metadata would show.

use super::inspect::Dims;
use super::{Status, check};
use crate::error::Result;

/// The length of each axis, with no allocation for up to six.
#[inline]
pub(crate) fn sizes(tensor: &tch::Tensor) -> Result<Dims> {
    let tensor = tensor.as_ptr().cast_mut();
    // SAFETY: the tensor is live, and `at_shape` writes one value for each of its `at_dim` axes.
    // torch-sys leaves null or a `strdup`ed message, as a `Status` is.
    unsafe {
        let rank = torch_sys::at_dim(tensor);
        check(Status(torch_sys::get_and_reset_last_err()))?;
        let mut sizes = match rank {
            0..=6 => Dims::from_buf_and_len([0; 6], rank),
            _ => Dims::from_elem(0, rank),
        };
        torch_sys::at_shape(tensor, sizes.as_mut_ptr());
        check(Status(torch_sys::get_and_reset_last_err()))?;
        Ok(sizes)
    }
}
