//! Helpers that the integration tests share.

pub mod commands;
mod manual;

use std::io::Write;
use std::sync::Once;

use proptest::test_runner::{Config, RngSeed};
use typetorch::{AnyDevice, tch};

/// Every device present, for tests that are written once and run on each: two logical CPUs, and
/// all GPUs. Without a GPU it says, once, that their share of the tests is skipped.
pub fn devices() -> Vec<AnyDevice> {
    static SKIPPED: Once = Once::new();
    let mut devices = vec![AnyDevice::Cpu(0), AnyDevice::Cpu(1)];
    devices.extend((0..tch::Cuda::device_count() as usize).map(AnyDevice::Cuda));
    if devices.len() == 2 {
        // Written directly, since the test harness hides what `eprintln!` prints.
        SKIPPED.call_once(|| {
            std::io::stderr().write_all(b"skipped on CUDA: no GPU is present\n").unwrap()
        });
    }
    devices
}

/// Settings for a property test that tries the same `cases` on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(2027), failure_persistence: None, ..Config::default() }
}
