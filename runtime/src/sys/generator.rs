//! The random generator that the calling thread draws from on a device.

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};

use torch_sys::C_tensor;

use super::{RawDevice, Status, check, new_tensor};
use crate::device::AnyDevice;
use crate::error::Result;

unsafe extern "C" {
    fn tt_with_own_generators(
        seed: u64,
        cards: bool,
        work: unsafe extern "C" fn(*mut c_void),
        context: *mut c_void,
    ) -> Status;
    safe fn tt_owns_card_generators() -> bool;
    safe fn tt_seed_own_generators(seed: u64) -> bool;
    safe fn tt_generator_seed(device: RawDevice, seed: &mut u64) -> Status;
    safe fn tt_generator_set_seed(device: RawDevice, shared: bool, seed: u64) -> Status;
    fn tt_generator_state(device: RawDevice, shared: bool, out: *mut *mut C_tensor) -> Status;
    fn tt_generator_set_state(device: RawDevice, shared: bool, state: *const C_tensor) -> Status;
}

/// Runs `body` with generators that this thread has to itself, all starting from `seed`. Threads
/// that share one would get their numbers in the order that they happen to arrive.
///
/// A kernel that takes no generator, such as CUDA's fused dropout, still uses the device's default.
pub(crate) fn with_own<T>(seed: u64, body: impl FnOnce() -> T) -> Result<T> {
    with_own_on(true, seed, body)
}

/// Whether this thread has generators of its own for devices other than the host.
pub(super) fn owns_cards() -> bool {
    tt_owns_card_generators()
}

/// [`with_own`] on the host, and on other devices if `cards` is set.
pub(super) fn with_own_on<T>(cards: bool, seed: u64, body: impl FnOnce() -> T) -> Result<T> {
    unsafe extern "C" fn call(context: *mut c_void) {
        // SAFETY: `with_own_on` passes a closure that outlives the bridge call.
        unsafe { (*context.cast::<&mut dyn FnMut()>())() }
    }
    let (mut body, mut outcome) = (Some(body), None);
    // A panic must not unwind through C++, so it is carried back.
    let mut work: &mut dyn FnMut() =
        &mut || outcome = body.take().map(|body| panic::catch_unwind(AssertUnwindSafe(body)));
    // SAFETY: `work` does not unwind, and is called on this thread before the bridge returns.
    check(unsafe { tt_with_own_generators(seed, cards, call, (&raw mut work).cast()) })?;
    Ok(outcome
        .expect("the bridge has called it")
        .unwrap_or_else(|panic| panic::resume_unwind(panic)))
}

/// Seeds every generator that the calling thread draws from.
pub(crate) fn seed_all(seed: u64) {
    if !tt_seed_own_generators(seed) {
        tch::manual_seed(seed.cast_signed());
    }
}

/// A seed for other generators, from the CPU's.
pub(crate) fn draw_seed() -> Result<u64> {
    Ok(tch::Tensor::f_randint(i64::MAX, [1], tch::kind::INT64_CPU)?.f_int64_value(&[0])? as u64)
}

pub(crate) fn seed(device: AnyDevice) -> Result<u64> {
    let mut seed = 0;
    check(tt_generator_seed(RawDevice::new(device)?, &mut seed))?;
    Ok(seed)
}

pub(crate) fn set_seed(device: AnyDevice, seed: u64) -> Result<()> {
    check(tt_generator_set_seed(RawDevice::new(device)?, false, seed))
}

/// A vector of bytes on the host.
pub(crate) fn state(device: AnyDevice) -> Result<tch::Tensor> {
    read(device, false)
}

/// That of the device's default generator, also on a thread that has its own.
pub(super) fn shared_state(device: AnyDevice) -> Result<tch::Tensor> {
    read(device, true)
}

pub(crate) fn set_state(device: AnyDevice, state: &tch::Tensor) -> Result<()> {
    write(device, false, state)
}

fn read(device: AnyDevice, shared: bool) -> Result<tch::Tensor> {
    let device = RawDevice::new(device)?;
    // SAFETY: the bridge writes a new tensor to `out` unless it fails.
    unsafe { new_tensor(|out| tt_generator_state(device, shared, out)) }
}

fn write(device: AnyDevice, shared: bool, state: &tch::Tensor) -> Result<()> {
    // SAFETY: the pointer is to a live tensor, whose dtype, layout and size libtorch checks.
    check(unsafe { tt_generator_set_state(RawDevice::new(device)?, shared, state.as_ptr()) })
}

/// While this lives, a device's default generator is elsewhere. Then it goes on where it was.
pub(crate) struct Reseeded {
    device: AnyDevice,
    old_state: tch::Tensor,
}

impl Reseeded {
    pub fn new(device: AnyDevice, seed: u64) -> Result<Self> {
        let reseeded = Self { device, old_state: shared_state(device)? };
        check(tt_generator_set_seed(RawDevice::new(device)?, true, seed)).map(|()| reseeded)
    }

    pub fn at(device: AnyDevice, state: &tch::Tensor) -> Result<Self> {
        let reseeded = Self { device, old_state: shared_state(device)? };
        write(device, true, state).map(|()| reseeded)
    }
}

impl Drop for Reseeded {
    fn drop(&mut self) {
        // A generator accepts the state that it gave.
        let _ = write(self.device, true, &self.old_state);
    }
}
