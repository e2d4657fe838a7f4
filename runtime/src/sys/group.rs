//! libtorch's process group.

use std::ffi::{CString, c_char, c_int, c_void};
use std::time::Duration;

use torch_sys::C_tensor;

use super::{Status, check};
use crate::error::{Error, ErrorKind, Result};

unsafe extern "C" {
    fn tt_group_join(
        host: *const c_char,
        port: u16,
        hosts_store: bool,
        prefix: *const c_char,
        interface: *const c_char,
        rank: c_int,
        size: c_int,
        timeout_ms: i64,
        out: *mut *mut c_void,
    ) -> Status;
    fn tt_group_sum(group: *mut c_void, tensors: *const *const C_tensor, count: usize) -> Status;
    fn tt_group_broadcast(group: *mut c_void, tensor: *const C_tensor, root: c_int) -> Status;
}

/// How to find the other processes.
pub(crate) struct Rendezvous {
    pub host: String,
    pub port: u16,
    pub hosts_store: bool,
    /// Keeps this attempt's keys apart from those that an earlier one left in the store.
    pub prefix: String,
    /// The network interface to use; empty for the one that the machine's name resolves to.
    pub interface: String,
    pub rank: u16,
    pub size: u16,
    pub timeout: Duration,
}

/// A connection to every other rank, which lasts until the process ends.
pub(crate) struct Group(*mut c_void);

// SAFETY: a c10d backend may be used from any thread.
unsafe impl Send for Group {}

impl Group {
    pub fn join(to: &Rendezvous) -> Result<Self> {
        let text = |text: &str| {
            CString::new(text).map_err(|error| Error::new(ErrorKind::Invalid, error.to_string()))
        };
        let (host, prefix, interface) = (text(&to.host)?, text(&to.prefix)?, text(&to.interface)?);
        // c10d adds the timeout to a clock of nanoseconds, which a longer one would overflow.
        let timeout = to.timeout.as_millis().clamp(1, 1 << 40) as i64;
        let mut group = std::ptr::null_mut();
        // SAFETY: the strings outlive the call, and the bridge writes a group unless it fails.
        check(unsafe {
            tt_group_join(
                host.as_ptr(),
                to.port,
                to.hosts_store,
                prefix.as_ptr(),
                interface.as_ptr(),
                to.rank.into(),
                to.size.into(),
                timeout,
                &raw mut group,
            )
        })?;
        Ok(Self(group))
    }

    /// Replaces each contiguous host tensor with its sum over the ranks.
    pub fn sum(&mut self, tensors: &[tch::Tensor]) -> Result<()> {
        let tensors: Vec<_> = tensors.iter().map(tch::Tensor::as_ptr).collect();
        // SAFETY: the group is never freed, and the list holds that many live tensors.
        check(unsafe { tt_group_sum(self.0, tensors.as_ptr(), tensors.len()) })
    }

    /// Replaces a contiguous host tensor with that of rank `root`.
    pub fn broadcast(&mut self, tensor: &tch::Tensor, root: usize) -> Result<()> {
        // SAFETY: the group is never freed, and the pointer is to a live tensor.
        check(unsafe { tt_group_broadcast(self.0, tensor.as_ptr(), root as c_int) })
    }
}
