//! Devices, as types and as values.

mod any;
mod typed;

pub use any::AnyDevice;
pub use typed::{Cpu, CpuN, Cuda, Device, Mps, Placement, StaticDevice};
