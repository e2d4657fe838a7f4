//! Scatter and gather, and training on several devices and in several processes.

mod failures;
mod gradients;
mod model;
mod ranks;
mod scatter;
mod state;
