//! The one engine behind moves, casts, replicas, scatters and loads.
//!
//! The upper half knows about models: [`settle`] finds the ties and overlaps among a value's
//! leaves ([`plan`], [`overlap`]) and keeps them ([`joint`]). The lower half knows only runs of
//! bytes: [`batch`] allocates the results ([`packing`]) and copies them within the host
//! ([`host`]), or [`staged`] streams them to, from and between cards: in chunks ([`chunk`]), through
//! pinned buffers ([`ring`]) and scratch memory on the card ([`card`]). What has gaps or a history
//! goes through libtorch's own copy ([`strided`]).

mod batch;
mod card;
pub(crate) mod chunk;
mod host;
mod joint;
mod overflow;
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
pub(crate) use overflow::{can_overflow, overflowing};
pub(crate) use overlap::sweep;
pub(crate) use overwrite::{Overwrite, assign, contradictions, overwrite, same_bits, writable};
pub(crate) use packing::allocate;
pub(crate) use settle::{Fault, settle};
