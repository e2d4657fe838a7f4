//! Divides a model's parameters among their owners, each tensor whole, and groups them for gathering.
//!
//! Whole tensors keep their types, and need no padding. A share is at most one tensor above the mean.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::World;
use super::layout::{Class, Layout, ModelLeaf};
use super::options::{Settings, Sharding};
use crate::device::{AnyDevice, Placement};
use crate::error::{Error, ErrorKind, Result};
use crate::moves::ToDevice;
use crate::sys::backend;
use crate::sys::hollow::{self, Elsewhere};
use crate::sys::inspect::{Id, inspect};
use crate::sys::note::{Holders, Note};
use crate::sys::storages::storages;
use crate::transfer::{Copying, Request, RequestPolicy, Transfer};
use crate::tree::{Context, LeafRef, LeafRequest, LeafType, Path, Policy, Site};
use crate::tree::{Moves, replace_by_id, table};

/// The owner of each tensor that has one: a rank among those of a copy, or else a replica.
pub(super) type Owners = FxHashMap<Id, usize>;

/// The unit that is gathered for the length of a call.
pub(super) const OUTSIDE: usize = 0;

/// For each leaf, the stages that have a handle on it. `None` if the code between them has one.
fn users(entries: &[ModelLeaf], settings: Settings) -> Vec<Option<Vec<usize>>> {
    let mut users = vec![(settings.sharding == Sharding::Stages).then(Vec::new); entries.len()];
    for entry in entries {
        match (&mut users[entry.leader], entry.stage) {
            (Some(stages), Some(stage)) => {
                stages.extend((stages.last() != Some(&stage)).then_some(stage))
            }
            (stages, _) => *stages = None,
        }
    }
    users
}

fn bytes(entry: &ModelLeaf) -> usize {
    entry.tensor.numel() * entry.tensor.kind().elt_size_in_bytes()
}

/// The owners for a model whose `layout` has none yet.
fn choose_owners(layout: &Layout) -> Result<Owners> {
    let (settings, mut owners) = (layout.settings, Owners::default());
    if settings.sharding == Sharding::Stages && layout.stages.is_empty() {
        let message = "the model has no stage to shard: wrap each block in a `Stage`, or use \
                       `shard_optimizer_state`";
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    let users = users(&layout.entries, settings);
    // What trains takes several times its size, so the two classes are balanced apart.
    for class in [Class::Trainable, Class::Frozen].into_iter().filter(|_| settings.owners > 1) {
        let is_free = |(entry, users): &(&ModelLeaf, &Option<_>)| {
            let is_alone = !entry.shares_storage && entry.pinned().is_none() && bytes(entry) > 0;
            let is_worth_it = class == Class::Trainable || users.is_some();
            entry.class == class && entry.rests() && !entry.writable && is_alone && is_worth_it
        };
        let mut free = Vec::from_iter(layout.entries.iter().zip(&users).filter(is_free));
        free.sort_by_key(|(entry, _)| Reverse(bytes(entry)));
        let mut shares =
            BinaryHeap::from_iter((0..settings.owners).map(|owner| Reverse((0, owner))));
        for (entry, _) in free {
            let Reverse((share, owner)) = &mut *shares.peek_mut().expect("there are owners");
            *share += bytes(entry);
            owners.insert(entry.meta()?.id, *owner);
        }
    }
    Ok(owners)
}

/// Gives each of `entries` that has an owner its unit: the tensors that are gathered together. Returns the
/// units that each of the `stages` needs.
pub(super) fn form_units(
    entries: &mut [ModelLeaf],
    stages: usize,
    settings: Settings,
) -> Vec<Vec<usize>> {
    let (mut needs, mut sizes) = (vec![Vec::new(); stages], vec![0]);
    let (mut known, mut open) = (FxHashMap::default(), None);
    let users = users(entries, settings);
    for (entry, users) in entries.iter_mut().zip(users).filter(|(entry, _)| entry.owner.is_some()) {
        let Some(users) = users else { continue };
        let is_one = users.len() == 1;
        entry.unit = *known.entry(users).or_insert_with_key(|users| {
            let is_small = |&unit: &usize| is_one && sizes[unit] < settings.bucket_bytes / 16;
            let unit = open.filter(is_small).unwrap_or(sizes.len());
            sizes.resize(sizes.len().max(unit + 1), 0);
            open = if is_one { Some(unit) } else { open };
            users.iter().for_each(|&stage| needs[stage].push(unit));
            unit
        });
        sizes[entry.unit] += bytes(entry);
    }
    needs
}

/// `model`, whose `layout` has no owners yet, with this process's share alone. Also the owners of its tensors.
pub(super) fn divide<M: ToDevice>(
    model: M,
    layout: &Layout,
    devices: &[AnyDevice],
    world: &World,
) -> Result<(M, Owners)> {
    let owners = &choose_owners(layout)?;
    if layout.settings.owners == 1 {
        return Ok((model, Owners::default()));
    }
    devices.iter().copied().try_for_each(backend::require)?;
    let (ranks, mut absent) = (layout.settings.ranks, FxHashMap::default());
    let owner_of = |entry: &ModelLeaf| Ok::<_, Error>(owners.get(&entry.meta()?.id).copied());
    for entry in layout.entries.iter().filter(|entry| ranks > 1 && entry.tie.is_none()) {
        if entry.meta()?.is_elsewhere() {
            return Err(Elsewhere::RANK.refusal().at(&entry.path));
        }
        if owner_of(entry)?.is_some_and(|owner| owner != world.rank() % ranks) {
            let meta = entry.meta()?;
            let hollow = hollow::sized(meta.sizes(), meta.kind()?, Arc::new(Elsewhere::RANK))?;
            (!meta.trainable).then(|| Note::of(&hollow).map(Note::set_frozen)).transpose()?;
            absent.insert(meta.id, hollow.f_set_requires_grad(meta.trainable)?);
        }
    }
    let mut source = model;
    replace_by_id(&mut source, |id| Some((absent.get(&id)?, devices[0])))?;
    let transfer = Transfer::default();
    let placing = Placing { transfer: &transfer, owners, devices };
    let mut placed = M::rebuild(&source, &Path::ROOT, Context::new(&placing, None))?;
    transfer.finish([&mut placed as _])?;

    let holders: Arc<dyn Holders> = Arc::new(FirstCopy { world: world.clone(), ranks });
    let mut new_owners = Owners::default();
    for (old, new) in layout.entries.iter().zip(table::<Moves>(&placed)?) {
        let Some(owner) = owner_of(old)? else { continue };
        new_owners.insert(new.meta()?.id, owner);
        if ranks > 1 {
            Note::of(&new.tensor)?.set_holders(Arc::clone(&holders));
        }
    }
    Ok((placed, new_owners))
}

/// Fails if a parameter of the model as it was `given` is now another tensor, and the program still has the
/// old one, which would keep its values while the model trains.
pub(super) fn expect_no_old_handles(given: Layout, now: &Layout) -> Result<()> {
    let (mut seen, mut replaced) = (FxHashSet::default(), Vec::new());
    for (old, new) in given.entries.iter().zip(&now.entries).filter(|_| now.settings.owners > 1) {
        if old.parameter
            && old.memory != new.memory
            && old.meta()?.strided
            && seen.insert(old.memory)
        {
            replaced.push((old.tensor.f_data()?, &new.path));
        }
    }
    drop(given);
    for (alias, path) in &replaced {
        if storages(alias)?.any(|storage| storage.users > 1) {
            let message = "sharding replaces this tensor, so a handle on it that is kept, or a view or a \
                           loss that comes from it, would not follow: drop that first, and take handles \
                           from `model()`";
            return Err(Error::new(ErrorKind::Tie, message).at(path));
        }
    }
    Ok(())
}

/// Moves each tensor to the device of the replica that owns it, or else to the first.
struct Placing<'a> {
    transfer: &'a Transfer,
    owners: &'a Owners,
    devices: &'a [AnyDevice],
}

impl Placing<'_> {
    fn to(&self, replica: usize) -> RequestPolicy<'_> {
        let device = self.devices[replica % self.devices.len()];
        RequestPolicy::new(Request::to(device, Copying::IfNeeded), self.transfer)
    }
}

impl Policy for Placing<'_> {
    fn tensor(
        &self,
        leaf: LeafRef<'_>,
        new: &LeafType,
        at: &Path<'_>,
        cx: Context<'_>,
    ) -> Result<AnyDevice> {
        let meta = inspect(leaf.tch)?;
        let policy = match meta.is_elsewhere() {
            true => RequestPolicy::new(
                Request { copying: Copying::Never, ..Request::STAY },
                self.transfer,
            ),
            false => self.to(self.owners.get(&meta.id).copied().unwrap_or(0)),
        };
        policy.tensor(leaf, new, at, cx)
    }

    fn device(
        &self,
        now: AnyDevice,
        types: Option<[Placement; 2]>,
        at: &Path<'_>,
        cx: Context<'_>,
    ) -> Result<AnyDevice> {
        self.to(0).device(now, types, at, cx)
    }

    fn custom(
        &self,
        now: Option<AnyDevice>,
        at: &Path<'_>,
        cx: Context<'_>,
    ) -> Result<LeafRequest> {
        self.to(0).custom(now, at, cx)
    }

    fn site(&self, _: Option<&Site>, _: &Path<'_>, _: Context<'_>) -> Option<Site> {
        None
    }
}

/// The first `ranks` ranks, which have each tensor once.
struct FirstCopy {
    world: World,
    ranks: usize,
}

impl Holders for FirstCopy {
    fn sum(&self, call: &str, values: [f64; 2]) -> Result<[f64; 2]> {
        let mut values = if self.world.rank() < self.ranks { values } else { [0.0; 2] };
        self.world.begin(call, &mut values).map(|()| values)
    }
}
