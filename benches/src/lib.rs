//! Helpers that the benchmarks share.

pub mod llama;
pub mod peer;
pub mod shapes;
pub mod timing;
