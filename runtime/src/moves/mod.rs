//! Moves, casts and replicas of whole values: the traits that users call.

mod boxed;
mod collections;
mod convert;
mod footprint;
mod impls;
mod link;
mod loan;
mod map;
mod part;
mod placed;
mod query;
mod rejected;
mod replace;
mod replicate;
mod to_device;
mod working;

pub use boxed::{Boxable, rebuild_boxed};
pub use convert::{Convert, ReplicateBounded, convert};
pub use footprint::Footprint;
pub(crate) use impls::unchanged;
pub(crate) use loan::Loan;
pub(crate) use map::copy_in_place;
pub use part::AnyLeaf;
pub use placed::{DeviceOf, DevicesOf, OnDevice, OnDevices};
pub(crate) use query::device_uses;
pub use rejected::Rejected;
pub use replace::{MapBatch, MapDevice, MapShape, ReplaceDevice, Rewrite};
pub(crate) use replicate::for_device_lists;
pub use replicate::{Devices, Pairwise, Replicate};
pub use to_device::ToDevice;
pub use working::WorkingCopy;
