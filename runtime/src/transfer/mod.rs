//! The one engine behind moves, casts, replicas, scatters and loads.
//!
//! The upper half knows about models: [`settle`] finds the ties and overlaps among a value's
//! leaves ([`plan`], [`overlap`]) and keeps them ([`joint`]). The lower half knows only runs of
//! bytes: [`batch`] packs them into few allocations ([`packing`]) and copies them within the host
//! ([`host`]), or [`staged`] streams them to, from and between cards: in chunks ([`chunk`]), through
//! pinned buffers ([`ring`]) and scratch memory on the card ([`card`]). What has gaps or a history
//! goes through libtorch's own copy ([`strided`]).

mod batch;
mod card;
mod chunk;
mod host;
mod joint;
mod overlap;
mod overwrite;
mod packing;
mod plan;
mod ring;
mod settle;
mod staged;
mod strided;

pub(crate) use batch::read;
pub(crate) use host::Source;
pub(crate) use overlap::sweep;
pub(crate) use overwrite::{Overwrite, assign, contradictions, overwrite, writable};
pub(crate) use packing::allocate;
pub(crate) use settle::{Fault, settle};
