//! The one engine behind moves, casts, replicas, scatters and loads.
//!
//! The upper half knows about models: [`settle`] finds the ties and overlaps among a value's
//! leaves ([`plan`], [`overlap`]) and keeps them ([`joint`]). The lower half knows only runs of
//! bytes: [`batch`] packs them into few allocations ([`packing`]) and copies them, within the host
//! ([`host`]) or through a ring of staging buffers ([`staged`]).

mod batch;
mod host;
mod joint;
mod overlap;
mod overwrite;
mod packing;
mod plan;
mod settle;
mod staged;

pub(crate) use batch::{Job, run};
pub(crate) use host::Source;
pub(crate) use overlap::sweep;
pub(crate) use overwrite::{Overwrite, assign, contradictions, overwrite, writable};
pub(crate) use packing::allocate;
pub(crate) use settle::{Fault, settle};
