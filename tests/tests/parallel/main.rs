//! Scatter and gather, and training on several devices and in several processes.

mod accumulating;
mod agreeing;
mod failures;
mod gradients;
mod joining;
mod model;
mod nccl;
mod overlap;
mod property;
mod randomness;
mod ranks;
mod resuming;
mod scatter;
mod sharded;
mod state;
mod writes;
