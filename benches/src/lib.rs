//! Helpers that the benchmarks share.

pub mod peer;
pub mod shapes;
pub mod timing;
