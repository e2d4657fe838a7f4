//! Keeps all ranks on one model: the same leaves, with the same values.

use tch::Kind;

use super::World;
use super::checksum::checksums;
use super::layout::{Layout, ModelLeaf};
use super::revisions::Revisions;
use super::vote::{self, Vote};
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::transfer::{Copying, assign, host_values, same_bits};

/// Fails on every rank, naming the first difference, unless all have rank 0's leaves.
pub(super) fn compare_layouts(layout: &Layout, world: &World) -> Result<()> {
    let (_, theirs) = world.first_text(Some(&layout.description))?.unwrap_or_default();
    let end = ["no more tensors"];
    let mut lines = layout.description.lines().chain(end).zip(theirs.lines().chain(end));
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

fn of_rank_0(entry: &ModelLeaf, world: &World) -> Result<tch::Tensor> {
    let value = host_values([&*entry.tensor], Copying::Always)?.remove(0);
    world.broadcast(&value, 0)?;
    Ok(value)
}

/// Gives every rank the parameters and buffers of rank 0.
pub(super) fn start_from_rank_0(layout: &Layout, world: &World) -> Result<()> {
    let mut state = layout.those(ModelLeaf::is_state);
    state.try_for_each(|(_, entry)| assign(&entry.tensor, &of_rank_0(entry, world)?))
}

/// This rank's vote on what has been written since the ranks last agreed, and on the values now.
pub(super) fn vote(layout: &Layout, revisions: &Revisions) -> Result<Vote> {
    let state = || layout.those(ModelLeaf::is_state);
    let writes = Vec::from_iter(state().map(|(position, _)| revisions.since_agreed(position)));
    let written = state().zip(&writes).filter(|&(_, &writes)| writes > 0);
    Ok(vote::of((checksums(written.map(|((_, entry), _)| &*entry.tensor))?, writes)))
}

/// For when the votes differ. Unlike machines round a step differently, and then all take rank
/// 0's values. Any larger difference is an error on every rank.
pub(super) fn reconcile(layout: &Layout, revisions: &Revisions, world: &World) -> Result<()> {
    let state = || layout.those(ModelLeaf::is_state);
    let mut written =
        Vec::from_iter(state().map(|(position, _)| revisions.since_agreed(position).min(1) as f64));
    world.add_up(&mut written)?;
    let mut outcome = Ok(());
    for ((_, entry), _) in state().zip(written).filter(|&(_, ranks)| ranks > 0.0) {
        let theirs = of_rank_0(entry, world)?;
        outcome = outcome.and_then(|()| adopt(entry, &theirs, world.rank()));
    }
    world.fail_together(outcome)
}

fn adopt(entry: &ModelLeaf, theirs: &tch::Tensor, rank: usize) -> Result<()> {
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
        "ranks 0 and {rank} have different values for it: make each load, write and optimizer step \
         the same on every rank"
    );
    Err(Error::new(ErrorKind::Replica, message).at(&entry.path))
}
