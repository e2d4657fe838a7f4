//! The random generators, as a part of a run that is saved.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{World, launch};
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::moves::unchanged;
use crate::sys::{backend, generator};
use crate::tree::stored::{Stored, decode, encode};
use crate::tree::{Context, Node, NodeMut, Path, Rebuild, Tree, walks};
use crate::{Device, Float, Replicate, ToDevice, deferred, moves::Rewrite};

/// Stands for every random generator of the job. A save stores where they are at that moment, and a load
/// puts them back there, so a resumed run draws what it would have drawn.
///
/// That covers the CPU, each GPU and each replica, and with [`World::save`] each rank.
///
/// ```
/// use typetorch::prelude::*;
///
/// #[derive(Parameters)]
/// struct Run {
///     random: RngState,
///     #[typetorch(stored)]
///     step: u64,
/// }
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("run.safetensors");
/// let mut run = Run { random: RngState, step: 3 };
/// run.save(&path)?;
/// let next = Tensor::<S1<2>, f32, _>::rand(Cpu);
/// run.load(&path)?;
/// assert!(next.equal(&next.rand_like()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// A rank refuses a file that another rank of a job saved by itself, since that lacks its generators.
#[derive(Clone, Copy, Debug, Default)]
#[doc(alias("get_rng_state", "set_rng_state"))]
pub struct RngState;

/// The state of each of a process's generators, by the name of its device.
type Generators = BTreeMap<String, ciborium::Value>;

#[derive(Serialize, Deserialize)]
struct Job {
    size: usize,
    /// Those of every rank, or of the one that saved them.
    ranks: BTreeMap<usize, Generators>,
}

thread_local! {
    /// The generators of every rank, while [`World::save`] runs.
    static GATHERED: RefCell<Vec<Generators>> = const { RefCell::new(Vec::new()) };
}

fn devices() -> impl Iterator<Item = AnyDevice> {
    let is_present = |device: &AnyDevice| backend::require(*device).is_ok();
    let cards = (0..=AnyDevice::MAX_INDEX).map(AnyDevice::Cuda).take_while(is_present);
    [AnyDevice::Cpu(0), AnyDevice::Mps].into_iter().filter(is_present).chain(cards)
}

fn own_generators() -> Result<Generators> {
    deferred::catch_up();
    let state = |device| Ok(Vec::<u8>::try_from(generator::state(device)?)?.into());
    devices().map(|device| state(device).map(|state| (device.to_string(), state))).collect()
}

/// Runs `save` while this thread knows the generators of every rank. All ranks must call it.
pub(super) fn with_all_ranks(world: &World, save: impl FnOnce() -> Result<()>) -> Result<()> {
    if world.size() > 1 {
        let own = world.fail_together(own_generators().and_then(|own| encode(&own)))?;
        let all = world.gather_bytes(&own)?;
        GATHERED.set(all.iter().map(|bytes| decode(bytes)).collect::<Result<_>>()?);
    }
    let saved = save();
    GATHERED.take();
    saved
}

/// The states in `bytes` that are this process's. A job that has grown repeats its ranks', whose replicas
/// still draw apart.
fn states_in(bytes: &[u8]) -> Result<Vec<(AnyDevice, tch::Tensor)>> {
    let (Job { size, ranks }, rank) = (decode(bytes)?, usize::from(launch::place()?.rank));
    let refuse = |message: String| Error::new(ErrorKind::Checkpoint, message);
    let stored = ranks.get(&(rank % size.max(1))).ok_or_else(|| {
        refuse(format!(
            "the file lacks the generators of rank {rank}: save with `World::save`, or `keep` this \
             field to go on with other random numbers"
        ))
    })?;
    let state = |device: AnyDevice| {
        let bytes = stored.get(&device.to_string())?.as_bytes();
        Some(Ok((device, tch::Tensor::from_slice(bytes.map_or(&[][..], |bytes| bytes)))))
    };
    devices().filter_map(state).collect()
}

impl Stored for RngState {
    fn to_bytes(&self) -> Result<Vec<u8>> {
        let (place, mut ranks) = (launch::place()?, BTreeMap::new());
        GATHERED.with_borrow(|all| ranks.extend(all.iter().cloned().enumerate()));
        ranks.insert(place.rank.into(), own_generators()?);
        encode(&Job { size: place.size.into(), ranks })
    }

    fn check(&self, bytes: &[u8]) -> Result<[Vec<String>; 2]> {
        for (device, state) in states_in(bytes)? {
            generator::with_own(0, || generator::set_state(device, &state))?.map_err(|error| {
                Error::new(
                    ErrorKind::Checkpoint,
                    format!("the state of {device} is damaged: {error}"),
                )
            })?;
        }
        Ok(Default::default())
    }

    fn load(&mut self, bytes: &[u8]) -> Result<()> {
        deferred::catch_up();
        states_in(bytes)?
            .iter()
            .try_for_each(|(device, state)| generator::set_state(*device, state))
    }
}

impl<M> Tree<M> for RngState {
    walks! {
        |self, at, visit|
        visit(at, Node::Stored(self)),
        visit.node(at, NodeMut::Stored(self))
    }
}

impl Rebuild<Self> for RngState {
    fn rebuild(_: &Self, _: &Path<'_>, _: Context<'_>) -> Result<Self> {
        Ok(Self)
    }
}

unchanged!([] RngState;);
