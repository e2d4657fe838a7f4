//! The devices that this machine has, for tests that are written once and run on each.

use std::io::Write;
use std::sync::Once;

use typetorch::{AnyDevice, tch};

/// Says that something is skipped, past the test harness, which hides what `eprintln!` prints.
pub fn skip(what: &str) {
    writeln!(std::io::stderr(), "skipped {what}").expect("standard error is open");
}

/// The CUDA cards, real or simulated.
pub fn cards() -> Vec<AnyDevice> {
    (0..tch::Cuda::device_count() as usize).map(AnyDevice::Cuda).collect()
}

/// Two logical CPUs and all GPUs. Without a card it says, once, that their share is skipped.
pub fn devices() -> Vec<AnyDevice> {
    static SKIPPED: Once = Once::new();
    if cards().is_empty() {
        SKIPPED.call_once(|| skip("on CUDA: no GPU is present"));
    }
    let mps = tch::utils::has_mps().then_some(AnyDevice::Mps);
    [AnyDevice::Cpu(0), AnyDevice::Cpu(1)].into_iter().chain(cards()).chain(mps).collect()
}

/// As [`devices`], for a test that needs `f64` or several threads, which MPS does not have.
pub fn devices_but_mps() -> Vec<AnyDevice> {
    devices().into_iter().filter(|&device| device != AnyDevice::Mps).collect()
}
