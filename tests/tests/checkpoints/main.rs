//! Saving and loading.

mod building;
mod converting;
mod damaged;
mod fixture;
mod keys;
mod modes;
mod peers;
mod references;
mod round_trip;
mod save_options;
mod saving;
mod shards;
mod stored;
mod support;
mod ties;
mod torch_save;
