//! Moves, casts and replicas of whole values: the traits that users call.

mod boxed;
mod convert;
mod impls;
mod placed;
mod query;
mod rejected;
mod replace;
mod replicate;
mod staging;
mod to_device;
mod value_on;

pub use boxed::{Boxable, retag_boxed};
pub use convert::{Convert, ReplicateBounded, convert};
pub(crate) use impls::unchanged;
pub use placed::{DeviceOf, DevicesOf, OnDevice, OnDevices};
pub(crate) use query::sites;
pub use rejected::Rejected;
pub use replace::{MapBatch, MapDevice, MapShape, ReplaceDevice, Rewrite};
pub(crate) use replicate::for_device_lists;
pub use replicate::{Devices, Pairwise, Replicate};
pub(crate) use staging::{Staging, transfer};
pub use to_device::ToDevice;
