//! Devices, as types and as values.

mod any;
mod backend;
mod replica;
pub(crate) mod same;
mod status;
mod typed;

pub use any::AnyDevice;
pub use backend::Backend;
pub use replica::Replica;
pub use status::{BackendStatus, Cause};
pub(crate) use typed::Placement;
pub use typed::{Cpu, CpuN, Cuda, Device, Mps, StaticDevice};
