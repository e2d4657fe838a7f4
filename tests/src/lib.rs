//! Helpers that the integration tests share.

pub mod commands;
mod devices;
pub mod launch;
mod manual;
pub mod process;
pub mod simulator;

pub use devices::{cards, devices, devices_but_mps, skip};
use proptest::test_runner::{Config, RngSeed};

/// Settings for a property test that tries the same `cases` on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(2027), failure_persistence: None, ..Config::default() }
}
