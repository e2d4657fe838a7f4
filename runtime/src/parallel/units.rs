//! One replica's room for the weights that others own. A unit's weights have memory only while it is gathered.
//!
//! The tensors stay, and their storages are emptied and filled. So what autograd has saved of them takes no
//! memory between a stage's two passes.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tch::Tensor;

use super::buckets::{self, Bucket};
use super::channel::Channel;
use super::layout::{Class, Layout};
use super::transit::Transit;
use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::Exchange;
use crate::sys::hollow::Elsewhere;
use crate::sys::inspect::{Id, inspect};
use crate::sys::stream::{Stream, queue_copies};

const NOT_GATHERED: Elsewhere = Elsewhere(
    c"the weight is sharded, and is here only while its stage runs: use it in `Stage::run`, compute in \
    another dtype with `set_stage_arithmetic`, and take no gradient of a gradient",
);

#[derive(Default)]
pub(super) struct Unit {
    parcels: Vec<Parcel>,
}

/// Some of one owner's weights.
struct Parcel {
    bucket: Bucket,
    owner: usize,
    /// The model's tensors, unless another rank has them.
    sources: Vec<Tensor>,
    /// The vector that the replica's are parts of, unless they are on the model's own elements.
    room: Option<Tensor>,
}

/// A unit on its way: each parcel's transit, and its new memory if that is here.
pub(super) struct Arriving(Vec<(Transit, Option<Tensor>)>);

/// The units of `layout` for a replica on `device`, and by their positions the leaves that they gather.
pub(super) fn prepare(
    layout: &Layout,
    device: AnyDevice,
) -> Result<(Vec<Unit>, FxHashMap<usize, Tensor>)> {
    let owned = layout.those(|entry| entry.owner.is_some());
    let owned =
        owned.map(|(position, entry)| (position, &*entry.tensor, (entry.unit, entry.owner)));
    let (mut units, mut leaves) = (vec![Unit::default()], FxHashMap::default());
    for ((unit, owner), bucket) in buckets::fill(owned, layout.settings.bucket_bytes, false)? {
        let entries = || bucket.members.iter().map(|member| &layout.entries[member.number]);
        let first = entries().next().expect("a bucket has members").meta()?;
        let is_elsewhere = first.is_elsewhere();
        let sources =
            entries().filter(|_| !is_elsewhere).map(|entry| entry.tensor.data()).collect();
        let is_here = !is_elsewhere && tch::Device::from(first.device()?) == device.into();
        let room = (!is_here).then(|| bucket.allocate(device)).transpose()?;
        if let Some(room) = &room {
            for (member, part) in bucket.members.iter().zip(bucket.parts(room)?) {
                let trains = layout.entries[member.number].class == Class::Trainable;
                leaves.insert(member.number, part.f_set_requires_grad(trains)?);
            }
            inspect(room)?.hollow_out(Arc::new(NOT_GATHERED))?;
        }
        units.resize_with(units.len().max(unit + 1), Unit::default);
        units[unit].parcels.push(Parcel {
            bucket,
            owner: owner.expect("it has one"),
            sources,
            room,
        });
    }
    Ok((units, leaves))
}

/// The storages that `units` empty and fill.
pub(super) fn storages(units: &[Unit]) -> Result<FxHashSet<Id>> {
    let rooms = units.iter().flat_map(|unit| &unit.parcels).flat_map(|parcel| &parcel.room);
    rooms.map(|room| Ok(inspect(room)?.storage)).collect()
}

impl Unit {
    pub fn is_empty(&self) -> bool {
        self.parcels.is_empty()
    }

    /// Starts to gather it: by a `channel`, whose ranks must all do so, or else from this process's devices.
    pub fn start(&self, channel: Option<&Channel>, device: AnyDevice) -> Result<Arriving> {
        let start = |Parcel { bucket, owner, sources, room }: &Parcel| {
            let sources = Vec::from_iter(sources);
            let memory = room.as_ref().map(|_| bucket.allocate(device)).transpose()?;
            let transit = match (channel, &memory) {
                (Some(channel), Some(memory)) => channel.start(memory, Exchange::From(*owner))?,
                (Some(channel), None) => {
                    channel.start(&bucket.vector_of(&sources)?, Exchange::From(*owner))?
                }
                (None, Some(memory)) => fetch(bucket, &sources, memory)?,
                (None, None) => Transit::default(),
            };
            Ok((transit, memory))
        };
        self.parcels.iter().map(start).collect::<Result<_>>().map(Arriving)
    }

    /// Gives the replica's weights the values that have been `arriving`.
    pub fn fill(&self, arriving: Arriving) -> Result<()> {
        self.parcels.iter().zip(arriving.finish()?).try_for_each(|(parcel, memory)| {
            parcel
                .room
                .iter()
                .zip(memory)
                .try_for_each(|(room, memory)| inspect(room)?.fill(&memory))
        })
    }

    pub fn empty(&self) -> Result<()> {
        self.parcels.iter().flat_map(|parcel| &parcel.room).try_for_each(|room| {
            match inspect(room)? {
                meta if meta.hollow => Ok(()),
                meta => meta.hollow_out(Arc::new(NOT_GATHERED)),
            }
        })
    }
}

impl Arriving {
    pub fn finish(self) -> Result<Vec<Option<Tensor>>> {
        self.0.into_iter().map(|(transit, memory)| transit.finish().map(|()| memory)).collect()
    }
}

/// Copies `sources` to `memory`, which is on another device.
fn fetch(bucket: &Bucket, sources: &[&Tensor], memory: &Tensor) -> Result<Transit> {
    let (tch::Device::Cuda(from), tch::Device::Cuda(_)) = (sources[0].device(), memory.device())
    else {
        memory.shallow_clone().f_copy_(&bucket.vector_of(sources)?)?;
        return Ok(Transit::default());
    };
    // The owner's stream for exchanges has followed its own at the start of the call, and no more since, so
    // that no replica waits for another's kernels.
    let _beside = Stream::for_exchanges(from)?.enter()?;
    Transit::on_cards(vec![memory.shallow_clone()], |memory| {
        queue_copies(&[(memory[0].shallow_clone(), bucket.vector_of(sources)?)])
    })
}
