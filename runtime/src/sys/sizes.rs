//! A tensor's sizes alone, for operations so quick that reading all of its metadata would show.

use torch_sys::C_tensor;

use super::inspect::{Dims, inspect};
use super::{Status, check};
use crate::error::Result;

unsafe extern "C" {
    fn tt_sizes(tensor: *const C_tensor, out: &mut [i64; 6], rank: &mut usize) -> Status;
}

/// The length of each axis, with no allocation for up to six.
#[inline]
pub(crate) fn sizes(tensor: &tch::Tensor) -> Result<Dims> {
    let (mut sizes, mut rank) = ([0; 6], 0);
    // SAFETY: the tensor is live, and the bridge writes at most six values.
    check(unsafe { tt_sizes(tensor.as_ptr(), &mut sizes, &mut rank) })?;
    match rank {
        0..=6 => {
            let mut sizes = Dims::inline(sizes);
            sizes.truncate(rank);
            Ok(sizes)
        }
        _ => Ok(inspect(tensor)?.sizes().into()),
    }
}
