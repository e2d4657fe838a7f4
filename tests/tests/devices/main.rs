//! Devices at run time: choosing one, feeding it, sharing it and freeing it.

mod backends;
mod batches;
mod footprint;
mod selection;
mod serving;
