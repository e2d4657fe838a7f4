//! Keeps all ranks on one model: the same leaves, with the same values.

use tch::Kind;

use super::World;
use super::checksum::{Checksum, checksum};
use super::layout::{Layout, ModelLeaf};
use super::revisions::Revisions;
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::block::allocate;
use crate::sys::group::Reduction;
use crate::transfer::{Copying, assign, host_values, same_bits};

/// Fails on every rank, naming the first difference, unless all have rank 0's leaves.
pub(super) fn compare_layouts(description: &str, world: &World) -> Result<()> {
    let (_, theirs) = world.first_text(Some(description))?.unwrap_or_default();
    let end = ["no more tensors"];
    let mut lines = description.lines().chain(end).zip(theirs.lines().chain(end));
    world.fail_together(lines.find(|(ours, theirs)| ours != theirs).map_or(
        Ok(()),
        |(ours, theirs)| {
            let rank = world.rank();
            let message = format!(
                "the ranks' models differ: where rank 0 has {theirs}, rank {rank} has {ours}"
            );
            Err(Error::new(ErrorKind::Replica, message))
        },
    ))
}

/// The values that `entry` has on the rank `root`, on the host. If that rank fails to read them, it notes
/// the error in `outcome`, and all get other values.
pub(super) fn of_rank(
    root: usize,
    entry: &ModelLeaf,
    world: &World,
    outcome: &mut Result<()>,
) -> Result<tch::Tensor> {
    let own = (world.rank() == root).then(|| host_values([&*entry.tensor], Copying::Always));
    let own = own.and_then(|own| own.map_err(|error| *outcome = Err(error.at(&entry.path))).ok());
    let room = || allocate(&entry.tensor.size(), entry.tensor.f_kind()?, crate::Cpu.into());
    let value = own.and_then(|mut own| own.pop()).map_or_else(room, Ok)?;
    world.broadcast(&value, root).map(|()| value)
}

/// For each of `hashes`, whether all ranks have it, and the same.
fn are_alike(hashes: impl Iterator<Item = Option<u64>>, world: &World) -> Result<Vec<bool>> {
    let own = hashes.map(|hash| hash.map_or(-1, |hash| (hash >> 1) as i64));
    let least = tch::Tensor::f_from_slice(&Vec::from_iter(own.chain([0])))?;
    let greatest = least.copy();
    world.reduce(&[(&least, Reduction::Min), (&greatest, Reduction::Max)])?;
    let ranges = Vec::<i64>::try_from(least)?.into_iter().zip(Vec::<i64>::try_from(greatest)?);
    Ok(ranges.map(|(least, greatest)| least == greatest && least >= 0).collect())
}

/// The leaves that are sharded over ranks, each with the hash of what has been done to it.
fn histories(layout: &Layout) -> impl Iterator<Item = (&ModelLeaf, Option<u64>)> {
    let sharded = layout.entries.iter().filter(|entry| layout.holder(entry).is_some());
    sharded.map(|entry| (entry, entry.meta().ok().and_then(|meta| Some(meta.note()?.history()))))
}

/// Gives every rank's model, of which `layout` is, the parameters and buffers that rank 0 has in `given`.
/// What is to come from the same file or seed on all ranks does not travel.
pub(super) fn start_from_rank_0(given: &Layout, layout: &Layout, world: &World) -> Result<()> {
    let state = || given.those(ModelLeaf::is_state);
    let fingerprint = |(_, entry): (_, &ModelLeaf)| entry.meta().ok()?.origin()?.fingerprint();
    let are_alike = are_alike(state().map(fingerprint), world)?;
    let mut outcome = Ok(());
    for ((position, entry), _) in state().zip(are_alike).filter(|(_, is_alike)| !is_alike) {
        let (value, own) = (of_rank(0, entry, world, &mut outcome)?, &layout.entries[position]);
        if !own.meta()?.is_elsewhere() {
            outcome = outcome.and_then(|()| assign(&own.tensor, &value));
        }
    }
    world.fail_together(outcome)
}

/// A checksum of what has been written since the ranks last agreed, among the leaves with this `holder`.
pub(super) fn vote(
    layout: &Layout,
    revisions: &Revisions,
    holder: Option<usize>,
) -> Result<Checksum> {
    let state =
        || layout.those(ModelLeaf::is_state).filter(|(_, entry)| layout.holder(entry) == holder);
    let writes = Vec::from_iter(state().map(|(position, _)| revisions.since_agreed(position)));
    let written = state().zip(&writes).filter(|&(_, &writes)| writes > 0);
    let histories = Vec::from_iter(histories(layout).map(|(_, history)| history));
    checksum(written.map(|((_, entry), _)| &*entry.tensor), (&writes, histories))
}

/// For when the votes differ. Unlike machines round a step differently, and then all take the lowest
/// rank's values. Any larger difference is an error on every rank.
pub(super) fn reconcile(layout: &Layout, revisions: &Revisions, world: &World) -> Result<()> {
    let are_alike = are_alike(histories(layout).map(|(_, history)| history), world)?;
    if let Some(((entry, _), _)) = histories(layout).zip(are_alike).find(|(_, is_alike)| !is_alike)
    {
        let message = "it is sharded, and the ranks have loaded or stepped it differently: make each load, \
                       learning rate and optimizer step the same on every rank";
        return Err(Error::new(ErrorKind::Replica, message).at(&entry.path));
    }
    let is_repeated =
        |entry| layout.holder(entry).is_none() || layout.settings.ranks < world.size();
    let state = || layout.those(ModelLeaf::is_state).filter(|(_, entry)| is_repeated(entry));
    let mut written =
        Vec::from_iter(state().map(|(position, _)| revisions.since_agreed(position).min(1) as f64));
    world.add_up(&mut written)?;
    let mut outcome = Ok(());
    for ((_, entry), _) in state().zip(written).filter(|&(_, ranks)| ranks > 0.0) {
        let root = layout.holder(entry).unwrap_or(0);
        let theirs = of_rank(root, entry, world, &mut outcome)?;
        if !entry.meta()?.is_elsewhere() {
            outcome = outcome.and_then(|()| adopt(entry, &theirs, [root, world.rank()]));
        }
    }
    world.fail_together(outcome)
}

fn adopt(entry: &ModelLeaf, theirs: &tch::Tensor, [root, rank]: [usize; 2]) -> Result<()> {
    let ours = host_values([&*entry.tensor], Copying::IfNeeded)?.remove(0);
    if same_bits(&ours, theirs)? {
        return Ok(());
    }
    let rounding = match ours.f_kind()? {
        Kind::BFloat16 => half::bf16::EPSILON.into(),
        Kind::Half => half::f16::EPSILON.into(),
        Kind::Double => 8.0 * f64::EPSILON,
        _ => 8.0 * f64::from(f32::EPSILON),
    };
    if dtype::is_float(ours.f_kind()?) {
        let typical = theirs.f_abs()?.f_mean(Kind::Double)?.f_double_value(&[])?;
        if typical.is_finite() && ours.f_allclose(theirs, rounding, rounding * typical, true)? {
            return assign(&entry.tensor, theirs);
        }
    }
    let message = format!(
        "ranks {root} and {rank} have different values for it: make each load, write and optimizer step \
         the same on every rank"
    );
    Err(Error::new(ErrorKind::Replica, message).at(&entry.path))
}
