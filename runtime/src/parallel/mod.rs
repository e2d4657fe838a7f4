//! Batches split over devices, and training on several devices and in several processes.

// Scatter and gather.
mod gather;
mod scatter;
mod shards;

// Processes, and what they exchange.
mod collective;
mod launch;
mod world;

// The data-parallel runner.
mod buckets;
mod buffers;
mod crew;
mod layout;
mod loss;
mod runner;
mod training;
mod worker;

pub use gather::GatherFrom;
pub use loss::Loss;
pub use runner::{DataParallel, Failure};
pub use scatter::{Divisible, Scatter, ScatterTo};
pub use world::World;
