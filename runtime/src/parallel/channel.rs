//! What carries a step's tensors: NCCL between cards, and else Gloo between ranks.

use std::sync::{Arc, Mutex};

use tch::Tensor;

use super::World;
use super::link::Link;
use super::transit::Transit;
use super::watch::{PATIENCE, Watch};
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::locked::Locked;
use crate::select::warn_once;
use crate::sys::Exchange;
use crate::sys::block::allocate;
use crate::sys::group::Group;
use crate::sys::inspect::inspect;
use crate::sys::nccl::{self, Communicators, UniqueId};
use crate::sys::nccl_trial::{Forming, expect_trial_sum};

/// A rank's channels, for a model that is sharded over each `ranks` neighbours. That may be 1.
pub(super) struct Channels {
    pub device: AnyDevice,
    pub ranks: usize,
    /// To those neighbours.
    pub within: Option<Channel>,
    /// To the ranks that hold the same tensors as this one.
    pub across: Option<Channel>,
}

impl Channels {
    /// Every rank must call it.
    pub fn form(world: &World, link: &Link, device: AnyDevice, ranks: usize) -> Result<Self> {
        let (copy, place, copies) =
            (world.rank() / ranks, world.rank() % ranks, world.size() / ranks);
        let form = |first, member, size: usize| {
            (size > 1)
                .then(|| Channel::form(world, link, device, first, (member, size)))
                .transpose()
        };
        let within = form(copy * ranks, place, ranks)?;
        Ok(Self { device, ranks, within, across: form(place, copy, copies)? })
    }
}

pub(super) struct Channel {
    engine: Engine,
    /// This rank's number among the members.
    pub member: usize,
    watch: Arc<Watch>,
}

enum Engine {
    Gloo(Group),
    Nccl(Arc<Communicators>, usize),
}

impl Channel {
    /// Joins the group whose lowest rank is `first`, as a `member` of `size`.
    fn form(
        world: &World,
        link: &Link,
        device: AnyDevice,
        first: usize,
        (member, size): (usize, usize),
    ) -> Result<Self> {
        let (watch, mut off_card) = (Arc::clone(&link.watch), [f64::from(device.card().is_none())]);
        world.add_up(&mut off_card)?;
        if let (Some(card), [0.0]) = (device.card(), off_card) {
            match join_nccl(world, card, first, (member, size))? {
                Ok(group) => {
                    watch.keep_watch_on(&group);
                    return Ok(Self { engine: Engine::Nccl(group, card), member, watch });
                }
                Err(error) => warn_of(&error),
            }
        }
        let (group, sum) = (link.group(first, (member, size))?, Tensor::from(member as f64 + 1.0));
        link.wait(group.start(&sum.f_view(1)?, Exchange::Sum))?;
        world.fail_together(expect_trial_sum(&sum, size))?;
        Ok(Self { engine: Engine::Gloo(group), member, watch })
    }

    /// Starts an exchange of a vector, which may be on any device.
    pub fn start(&self, vector: &Tensor, exchange: Exchange) -> Result<Transit> {
        self.watch.check()?;
        self.watch.note_activity();
        let (sends, receives) = match exchange {
            Exchange::Sum => (true, true),
            Exchange::SumTo(root) => (true, root == self.member),
            Exchange::From(root) => (root == self.member, root != self.member),
        };
        let device = match self.engine {
            Engine::Gloo(_) => AnyDevice::Cpu(0),
            Engine::Nccl(_, card) => AnyDevice::Cuda(card),
        };
        let vector = as_sent(vector, exchange)?;
        let (staged, target) = match vector.device() == device.into() {
            true => (vector, None),
            false if sends => (vector.f_to(device.into())?, receives.then_some(vector)),
            false => (allocate(&vector.size(), vector.f_kind()?, device)?, Some(vector)),
        };
        let transit = match &self.engine {
            Engine::Gloo(group) => {
                let work = group.start(&staged, exchange)?;
                Transit::on_host(staged, work, Arc::clone(&self.watch))
            }
            Engine::Nccl(group, _) => between_cards(group, &[staged], exchange)?,
        };
        Ok(transit.bound_for(target))
    }
}

/// The elements of `vector` in a dtype that both engines take for `exchange`.
fn as_sent(vector: &Tensor, exchange: Exchange) -> Result<Tensor> {
    let meta = inspect(vector)?;
    match exchange {
        Exchange::From(_) => meta.flat_bytes(),
        _ if vector.is_complex() => Ok(meta.flat()?.f_view_as_real()?),
        _ => meta.flat(),
    }
}

/// Starts an exchange of `vectors`, one on each card of `group`.
pub(super) fn between_cards(
    group: &Communicators,
    vectors: &[Tensor],
    exchange: Exchange,
) -> Result<Transit> {
    let sent = vectors.iter().map(|vector| as_sent(vector, exchange)).collect::<Result<_>>()?;
    Transit::on_cards(sent, |sent| group.start(sent, exchange))
}

/// NCCL's group of one process's `devices`, if they are several cards, all different, and it works.
pub(super) fn group_of(devices: &[AnyDevice]) -> Option<Arc<Communicators>> {
    // A group takes seconds to form, so it is kept.
    type Known = Vec<(Vec<usize>, Option<Arc<Communicators>>)>;
    static KNOWN: Mutex<Known> = Mutex::new(Vec::new());
    let cards = devices.iter().map(|device| device.card()).collect::<Option<Vec<_>>>()?;
    if cards.len() < 2 || (1..cards.len()).any(|count| cards[..count].contains(&cards[count])) {
        return None;
    }
    let mut known = KNOWN.locked();
    if let Some((_, group)) = known.iter().find(|(others, _)| *others == cards) {
        return group.clone();
    }
    let group = Forming::among(&cards).inspect_err(warn_of);
    if !group.as_ref().is_err_and(|error| error.kind() == ErrorKind::OutOfMemory) {
        known.push((cards, group.clone().ok()));
    }
    group.ok()
}

fn warn_of(error: &Error) {
    warn_once(format!(
        "cards exchange tensors by slower copies, since NCCL cannot be used: {error}"
    ));
}

/// The inner error, which all ranks get, is why NCCL cannot be used.
fn join_nccl(
    world: &World,
    card: usize,
    first: usize,
    (member, size): (usize, usize),
) -> Result<Result<Arc<Communicators>>> {
    let id = match member {
        0 => nccl::unique_id().map(|id| id.0.to_vec()),
        _ => nccl::version().map(|_| Vec::new()),
    };
    let ids = world.gather_bytes(id.as_deref().unwrap_or_default())?;
    if let Err(error) = world.fail_together(id) {
        return Ok(Err(error));
    }
    let id = UniqueId(ids[first][..].try_into().expect("the first member has sent one"));
    let (forming, mut outcome) =
        (Forming::start(id, &[card], member, size, world.timeout / 2), None);
    loop {
        outcome = outcome.or_else(|| forming.outcome(PATIENCE));
        let mut ranks = [matches!(outcome, Some(Err(_))), outcome.is_none()].map(f64::from);
        world.add_up(&mut ranks)?;
        if ranks[0] > 0.0 || ranks[1] == 0.0 {
            let agreed = world.fail_together(outcome.transpose());
            return Ok(agreed.map(|group| group.expect("all have joined")));
        }
    }
}
