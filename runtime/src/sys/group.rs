//! libtorch's process group, and the store through which its ranks find each other.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::time::Duration;

use torch_sys::C_tensor;

use super::{Status, check};
use crate::error::{Error, ErrorKind, Result};

type Text = *const c_char;

unsafe extern "C" {
    fn tt_store_connect(
        host: Text,
        port: u16,
        serves: bool,
        timeout_ms: i64,
        out: &mut *mut c_void,
    ) -> Status;
    fn tt_store_set(store: *mut c_void, key: Text, value: Text) -> Status;
    fn tt_store_get(store: *mut c_void, key: Text, value: &mut *mut c_char) -> Status;
    fn tt_store_has(store: *mut c_void, key: Text, has: &mut bool) -> Status;
    fn tt_group_join(
        store: *mut c_void,
        prefix: Text,
        interface: Text,
        rank: c_int,
        size: c_int,
        timeout_ms: i64,
        out: &mut *mut c_void,
    ) -> Status;
    fn tt_group_reduce(
        group: *mut c_void,
        tensors: *const *const C_tensor,
        operations: *const ReduceOp,
        count: usize,
    ) -> Status;
    fn tt_group_broadcast(group: *mut c_void, tensor: *const C_tensor, root: c_int) -> Status;
}

fn text(text: &str) -> Result<CString> {
    CString::new(text).map_err(|error| Error::new(ErrorKind::Invalid, error.to_string()))
}

/// c10d adds a timeout to a clock of nanoseconds, which a longer one would overflow.
fn milliseconds(timeout: Duration) -> i64 {
    timeout.as_millis().clamp(1, 1 << 40) as i64
}

/// A connection to the job's key-value store, which lasts until the process ends.
pub(crate) struct Store(*mut c_void);

impl Store {
    /// Connects to the store, and with `serves` starts it first.
    pub fn connect(host: &str, port: u16, serves: bool, timeout: Duration) -> Result<Self> {
        let (host, mut store) = (text(host)?, std::ptr::null_mut());
        // SAFETY: the string outlives the call, and the bridge writes a store unless it fails.
        check(unsafe {
            tt_store_connect(host.as_ptr(), port, serves, milliseconds(timeout), &mut store)
        })?;
        Ok(Self(store))
    }

    pub fn set(&self, key: &str, value: &str) -> Result<()> {
        let (key, value) = (text(key)?, text(value)?);
        // SAFETY: the store is never freed, and the strings outlive the call.
        check(unsafe { tt_store_set(self.0, key.as_ptr(), value.as_ptr()) })
    }

    /// The value of `key`, once it has one.
    pub fn get(&self, key: &str) -> Result<String> {
        let (key, mut value) = (text(key)?, std::ptr::null_mut());
        // SAFETY: as in `set`. Unless the call fails, `value` is a string from `strdup`.
        unsafe {
            check(tt_store_get(self.0, key.as_ptr(), &mut value))?;
            let owned = CStr::from_ptr(value).to_string_lossy().into_owned();
            libc::free(value.cast());
            Ok(owned)
        }
    }

    pub fn has(&self, key: &str) -> Result<bool> {
        let (key, mut has) = (text(key)?, false);
        // SAFETY: as in `set`.
        check(unsafe { tt_store_has(self.0, key.as_ptr(), &mut has) })?;
        Ok(has)
    }
}

/// The numbers are those of `c10d::ReduceOp`.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum ReduceOp {
    Sum = 0,
    Min = 3,
    Max = 4,
}

/// A connection to every other rank, which lasts until the process ends.
pub(crate) struct Group(*mut c_void);

// SAFETY: a c10d backend may be used from any thread.
unsafe impl Send for Group {}

impl Group {
    /// Meets the other ranks under `prefix` in `store`. An empty `interface` is the one that the
    /// machine's name resolves to.
    pub fn join(
        store: &Store,
        prefix: &str,
        interface: &str,
        (rank, size): (u16, u16),
        timeout: Duration,
    ) -> Result<Self> {
        let (prefix, interface, mut group) =
            (text(prefix)?, text(interface)?, std::ptr::null_mut());
        let (rank, size, timeout) = (rank.into(), size.into(), milliseconds(timeout));
        // SAFETY: the strings outlive the call, and the bridge writes a group unless it fails.
        check(unsafe {
            tt_group_join(
                store.0,
                prefix.as_ptr(),
                interface.as_ptr(),
                rank,
                size,
                timeout,
                &mut group,
            )
        })?;
        Ok(Self(group))
    }

    /// Replaces each contiguous host tensor with its reduction over the ranks.
    pub fn reduce(&mut self, tensors: &[(tch::Tensor, ReduceOp)]) -> Result<()> {
        let (pointers, operations): (Vec<_>, Vec<_>) =
            tensors.iter().map(|(tensor, operation)| (tensor.as_ptr(), *operation)).unzip();
        // SAFETY: the group is never freed, and both lists have that many items.
        check(unsafe {
            tt_group_reduce(self.0, pointers.as_ptr(), operations.as_ptr(), tensors.len())
        })
    }

    /// Replaces a contiguous host tensor with that of rank `root`.
    pub fn broadcast(&mut self, tensor: &tch::Tensor, root: usize) -> Result<()> {
        // SAFETY: the group is never freed, and the pointer is to a live tensor.
        check(unsafe { tt_group_broadcast(self.0, tensor.as_ptr(), root as c_int) })
    }
}
