//! Batches split over devices, and training on several devices and in several processes.

// Scatter and gather.
mod gather;
mod items;
mod join;
mod rows;
mod scatter;
mod shards;

// Processes, and what they exchange.
mod channel;
mod control;
mod launch;
mod link;
mod random;
mod rendezvous;
mod saving;
mod transit;
mod vote;
mod watch;
mod world;

// The data-parallel runner and its replicas.
mod layout;
mod options;
mod refresh;
mod replicas;
mod revisions;
mod runner;
mod threads;
mod worker;

// A training step.
mod backward;
mod buckets;
mod delivery;
mod gradient;
mod loss;
mod merge;
mod summation;
mod sums;
mod training;

// Keeping its ranks together.
mod agreement;
mod call;
mod checksum;
mod summary;

// Sharding.
mod division;
mod gathering;
mod units;

pub use gather::{GatherFrom, Scatter};
pub use items::Items;
pub use loss::Loss;
pub use options::ParallelOptions;
pub use random::RngState;
pub use runner::{DataParallel, Failure};
pub use scatter::{Divisible, ScatterTo};
pub use world::World;
