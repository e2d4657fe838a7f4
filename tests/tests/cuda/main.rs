//! What only a card shows: staging, streams, full memory, contexts and failed kernels.
//!
//! All of it runs on simulated cards, and what needs no counter or second stream on real ones too.

mod attention;
mod contexts;
mod failures;
mod full;
mod mps;
mod nvrtc;
mod staging;
mod streams;
mod support;
mod traffic;
