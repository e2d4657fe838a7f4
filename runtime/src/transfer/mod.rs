//! The one engine behind moves, casts, replicas, scatters and loads.
//!
//! | Step | Modules |
//! |---|---|
//! | rebuild a value, and decide where each tensor goes | [`values`], [`request`] |
//! | find the ties and overlapping views, and keep them | [`copy`], [`plan`], [`overlap`], [`views`] |
//! | copy dense tensors as one batch | [`batch`]; on the host [`host`] |
//! | stream them to, from and between cards | [`staged`], [`chunk`], [`ring`], [`card`] |
//! | read tensors that have no memory from their files, or make their values | [`hollow`] |
//! | fetch the weights of the next stage | [`ahead`] |
//! | leave to libtorch non-dense tensors and those that autograd tracks | [`strided`] |
//! | write into tensors that exist, as a load does | [`mod@overwrite`] |

mod ahead;
mod batch;
mod card;
pub(crate) mod chunk;
mod copy;
mod hollow;
mod host;
mod leaf;
mod overflow;
mod overlap;
mod overwrite;
mod plan;
mod request;
mod ring;
mod staged;
mod strided;
mod values;
mod views;

pub(crate) use ahead::{Lookahead, Wanted};
pub(crate) use batch::read;
pub(crate) use host::Source;
pub(crate) use overflow::{can_overflow, not_finite, overflowing};
pub(crate) use overlap::{Sets, sweep};
pub(crate) use overwrite::{
    Overwrite, assign, assign_together, contradictions, overwrite, same_bits, without_repeats,
};
pub(crate) use request::{Copying, Request, RequestPolicy, Route, Transfer};
pub(crate) use ring::InFlight;
pub(crate) use values::{host_values, transfer, transfer_each};
pub(crate) use views::view_like;
