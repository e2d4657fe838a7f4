//! Models that are divided over replicas or ranks.

mod habits;
mod memory;
mod model;
mod precision;
mod property;
mod refusals;
mod saving;
