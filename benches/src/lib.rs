//! Helpers that the benchmarks share.

pub mod peer;
pub mod shapes;
pub mod smollm2;
pub mod timing;
