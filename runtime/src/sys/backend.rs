//! Which devices libtorch can use.

use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};

/// Succeeds if tensors can be put on `device`; else says why not.
#[inline]
pub(crate) fn require(device: AnyDevice) -> Result<()> {
    let missing = |why: String| {
        Err(Error::new(ErrorKind::Unavailable, format!("{device} is not available: {why}")))
    };
    match device.check_index()? {
        AnyDevice::Cuda(index) if index as i64 >= tch::Cuda::device_count() => {
            missing(format!("libtorch sees {} CUDA devices", tch::Cuda::device_count()))
        }
        AnyDevice::Mps if !tch::utils::has_mps() => missing("libtorch sees no MPS device".into()),
        _ => Ok(()),
    }
}
