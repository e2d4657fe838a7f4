//! libtorch's process group, and the store through which its ranks find each other.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::time::Duration;

use torch_sys::C_tensor;

use super::{Exchange, Status, check, exit};
use crate::error::{Error, ErrorKind, Result};

type Text = *const c_char;

/// Declares the bridge's functions. Without the feature they are absent, and no job is ever joined.
macro_rules! distributed {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        #[cfg(feature = "distributed")]
        unsafe extern "C" {
            $(fn $name($($argument: $type),*) $(-> $result)?;)*
        }
        $(
            #[cfg(not(feature = "distributed"))]
            unsafe fn $name($(_: $type),*) $(-> $result)? {
                unreachable!("the feature `distributed` is off")
            }
        )*
    };
}

type Handle = *mut c_void;

distributed! {
    fn tt_store_connect(host: Text, port: u16, serves: bool, timeout_ms: i64, out: &mut Handle) -> Status;
    fn tt_store_set(store: Handle, key: Text, value: Text) -> Status;
    fn tt_store_get(store: Handle, key: Text, value: &mut *mut c_char) -> Status;
    fn tt_store_has(store: Handle, key: Text, has: &mut bool) -> Status;
    fn tt_group_join(
        store: Handle,
        prefix: Text,
        interface: Text,
        rank: c_int,
        size: c_int,
        timeout_ms: i64,
        out: &mut Handle,
    ) -> Status;
    fn tt_group_free(group: Handle);
    fn tt_group_all_reduce(group: Handle, tensor: *const C_tensor, how: Reduction, out: &mut Handle) -> Status;
    fn tt_group_reduce(group: Handle, tensor: *const C_tensor, root: c_int, out: &mut Handle) -> Status;
    fn tt_group_broadcast(group: Handle, tensor: *const C_tensor, root: c_int, out: &mut Handle) -> Status;
    fn tt_group_pass(group: Handle, tensor: *const C_tensor, other: c_int, sends: bool) -> Status;
    fn tt_work_wait(work: Handle, timeout_ms: i64, done: &mut bool) -> Status;
    fn tt_work_free(work: Handle);
}

fn text(text: &str) -> Result<CString> {
    CString::new(text).map_err(|error| Error::new(ErrorKind::Invalid, error.to_string()))
}

/// c10d adds a timeout to a clock of nanoseconds, which a longer one would overflow.
fn milliseconds(timeout: Duration) -> i64 {
    timeout.as_millis().clamp(1, 1 << 40) as i64
}

/// A connection to the job's key-value store, which lasts until the process ends.
pub(crate) struct Store(Handle);

// SAFETY: c10d's store takes a lock in each call.
unsafe impl Send for Store {}
// SAFETY: as above.
unsafe impl Sync for Store {}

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

/// How the ranks' values of an element become one. The numbers are those of `c10d::ReduceOp`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Reduction {
    Sum = 0,
    Min = 3,
    Max = 4,
}

/// A connection to every other rank of a group. Its calls take contiguous host tensors.
pub(crate) struct Group(Handle);

// SAFETY: Gloo's process group queues its work under a lock.
unsafe impl Send for Group {}
// SAFETY: as above.
unsafe impl Sync for Group {}

impl Group {
    /// Meets the other ranks under `prefix` in `store`. An empty `interface` is the one that the
    /// machine's name resolves to.
    pub fn join(
        store: &Store,
        prefix: &str,
        interface: &str,
        (rank, size): (usize, usize),
        timeout: Duration,
    ) -> Result<Self> {
        let (prefix, interface, mut group) =
            (text(prefix)?, text(interface)?, std::ptr::null_mut());
        let (rank, size, timeout) = (rank as c_int, size as c_int, milliseconds(timeout));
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

    /// Starts to replace `tensor` with its reduction over the ranks.
    pub fn all_reduce(&self, tensor: &tch::Tensor, how: Reduction) -> Result<Work> {
        let mut work = Work(std::ptr::null_mut());
        // SAFETY: the group and the tensor are live, and the bridge writes a work unless it fails.
        check(unsafe { tt_group_all_reduce(self.0, tensor.as_ptr(), how, &mut work.0) })?;
        Ok(work)
    }

    /// Starts an exchange. A sum leaves any contents on the ranks that do not get it.
    pub fn start(&self, tensor: &tch::Tensor, exchange: Exchange) -> Result<Work> {
        let (mut work, pointer) = (Work(std::ptr::null_mut()), tensor.as_ptr());
        // SAFETY: as in `all_reduce`.
        check(unsafe {
            match exchange {
                Exchange::Sum => return self.all_reduce(tensor, Reduction::Sum),
                Exchange::SumTo(root) => tt_group_reduce(self.0, pointer, root as _, &mut work.0),
                Exchange::From(root) => tt_group_broadcast(self.0, pointer, root as _, &mut work.0),
            }
        })?;
        Ok(work)
    }

    /// Gives `tensor` on the rank `to` the value that it has on `from`. Only those two call it.
    pub fn pass(&self, tensor: &tch::Tensor, [from, to]: [usize; 2], own: usize) -> Result<()> {
        let other = if own == from { to } else { from };
        // SAFETY: the group and the tensor are live.
        check(unsafe { tt_group_pass(self.0, tensor.as_ptr(), other as c_int, own == from) })
    }
}

impl Drop for Group {
    // That waits for its work, which fails once another rank has closed its end.
    fn drop(&mut self) {
        let (group, running) = (self.0.expose_provenance(), exit::Running::new());
        let _ = std::thread::Builder::new().spawn(move || {
            // SAFETY: the group is owned, and freed only here.
            unsafe { tt_group_free(std::ptr::with_exposed_provenance_mut(group)) };
            drop(running);
        });
    }
}

/// An exchange that has been started.
pub(crate) struct Work(Handle);

// SAFETY: any thread may wait for a work or free it.
unsafe impl Send for Work {}

impl Work {
    /// Whether it has ended within `time`.
    pub fn wait(&self, time: Duration) -> Result<bool> {
        let mut done = false;
        // SAFETY: the work is owned.
        check(unsafe { tt_work_wait(self.0, milliseconds(time), &mut done) }).map(|()| done)
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        // SAFETY: the work is null or owned, and freed only here.
        unsafe { tt_work_free(self.0) }
    }
}
