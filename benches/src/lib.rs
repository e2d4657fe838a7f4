//! Helpers that the benchmarks share.

pub mod shapes;
