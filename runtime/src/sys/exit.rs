//! Ending the process while a thread of ours may be inside libtorch.
//!
//! `exit` runs libtorch's destructors under that thread, which then crashes. So a handler that runs
//! before them ends the process there and then, with the same status.

use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering};

static RUNNING: AtomicUsize = AtomicUsize::new(0);

/// Held by a thread that nothing may wait for.
pub(crate) struct Running(());

impl Running {
    pub fn new() -> Self {
        static FIRST: Once = Once::new();
        FIRST.call_once(precede_destructors);
        RUNNING.fetch_add(1, Ordering::SeqCst);
        Self(())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        RUNNING.fetch_sub(1, Ordering::SeqCst);
    }
}

/// Puts the handler before all destructors that have been registered so far.
pub(crate) fn precede_destructors() {
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::{c_int, c_void};

        unsafe extern "C" {
            safe fn on_exit(
                handler: extern "C" fn(c_int, *mut c_void),
                argument: *mut c_void,
            ) -> c_int;
        }
        extern "C" fn handler(status: c_int, _: *mut c_void) {
            if RUNNING.load(Ordering::SeqCst) > 0 {
                // SAFETY: null asks for all of C's streams to be flushed, and the process is ending.
                unsafe {
                    libc::fflush(std::ptr::null_mut());
                    libc::_exit(status);
                }
            }
        }
        on_exit(handler, std::ptr::null_mut());
    }
}
