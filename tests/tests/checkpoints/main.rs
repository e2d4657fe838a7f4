//! Saving and loading.

mod building;
mod damaged;
mod fixture;
mod keys;
mod peers;
mod round_trip;
mod saving;
mod shards;
mod support;
mod ties;
