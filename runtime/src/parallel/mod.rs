//! Batches split over devices, and training on several devices and in several processes.

// Scatter and gather.
mod gather;
mod items;
mod join;
mod rows;
mod scatter;
mod shards;

// Processes, and what they exchange.
mod collective;
mod launch;
mod random;
#[cfg(feature = "distributed")]
mod rendezvous;
mod vote;
mod world;

// The data-parallel runner.
mod agreement;
mod backward;
mod buckets;
mod checksum;
mod gradient;
mod layout;
mod loss;
mod merge;
mod replicas;
mod revisions;
mod runner;
mod threads;
mod training;
mod worker;

pub use gather::{GatherFrom, Scatter};
pub use items::Items;
pub use loss::Loss;
pub use random::RngState;
pub use runner::{DataParallel, Failure};
pub use scatter::{Divisible, ScatterTo};
pub use world::World;
