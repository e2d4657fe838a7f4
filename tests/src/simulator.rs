//! What the simulated cards of `tests/simulated-cuda` let a test see and do.

use std::ffi::{CStr, c_char, c_void};
use std::mem::transmute_copy;

use typetorch::{AnyDevice, tch};

/// Proof that this process runs on simulated cards.
#[derive(Clone, Copy)]
pub struct Simulator {
    counter: unsafe extern "C" fn(*const c_char) -> usize,
    reset_counters: extern "C" fn(),
    take_peak: extern "C" fn(usize) -> usize,
    has_context: extern "C" fn(usize) -> bool,
    use_stream: extern "C" fn(usize, usize),
    record_stream: unsafe extern "C" fn(*const c_void),
}

/// The function of this name in any loaded library.
///
/// # Safety
/// `F` must be a pointer to a function of that one's signature.
unsafe fn function<F>(name: &CStr) -> Option<F> {
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    // SAFETY: by the caller's guarantee.
    (!address.is_null()).then(|| unsafe { transmute_copy(&address) })
}

fn index(card: AnyDevice) -> usize {
    let AnyDevice::Cuda(index) = card else { panic!("{card} is no card") };
    index
}

impl Simulator {
    /// `None` on real cards, and with none.
    pub fn find() -> Option<Self> {
        // SAFETY: the fields have the signatures that `probes.cpp` defines.
        unsafe {
            Some(Self {
                counter: function(c"simcuda_counter")?,
                reset_counters: function(c"simcuda_reset_counters")?,
                take_peak: function(c"simcuda_take_peak")?,
                has_context: function(c"simcuda_has_context")?,
                use_stream: function(c"simcuda_use_stream")?,
                record_stream: function(c"simcuda_record_stream")?,
            })
        }
    }

    /// One of the process's counters, which the simulator's README lists.
    pub fn count(self, name: &CStr) -> usize {
        // SAFETY: the name is a C string.
        unsafe { (self.counter)(name.as_ptr()) }
    }

    /// Sets all counters to 0.
    pub fn reset_counters(self) {
        (self.reset_counters)();
    }

    /// The most bytes that tensors have had on `card` since the last call.
    pub fn take_peak(self, card: AnyDevice) -> u64 {
        (self.take_peak)(index(card)) as u64
    }

    /// Whether anything has started a context on `card`.
    pub fn has_context(self, card: AnyDevice) -> bool {
        (self.has_context)(index(card))
    }

    /// Runs `body` on a stream of `card` that is not the default one, and that nothing else uses.
    pub fn on_another_stream<T>(self, card: AnyDevice, body: impl FnOnce() -> T) -> T {
        const LAST: usize = 32;
        (self.use_stream)(index(card), LAST);
        let result = body();
        (self.use_stream)(index(card), 0);
        result
    }

    /// libtorch's `record_stream`, with the current stream.
    pub fn record_stream(self, tensor: &tch::Tensor) {
        // SAFETY: the pointer is to a live `at::Tensor`.
        unsafe { (self.record_stream)(tensor.as_ptr().cast()) }
    }
}
