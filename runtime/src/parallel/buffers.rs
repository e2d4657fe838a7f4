//! The rule for running statistics: a buffer becomes the mean of the replicas' values, weighted by
//! their rows, and rounded if it holds integers. An element that none changed stays exact.

use tch::Kind;

use super::World;
use super::layout::{Class, Layout};
use crate::device::Cpu;
use crate::error::{Error, ErrorKind, Result};
use crate::moves::ToDevice;
use crate::sys::inspect::inspect;
use crate::sys::number;
use crate::sys::stream::queue_copies;
use crate::transfer::assign;
use crate::tree::{Moves, Walk, each_tensor};

/// The model's own buffers, on the host.
pub(super) fn of_model(layout: &Layout) -> Result<Vec<tch::Tensor>> {
    on_host(
        layout
            .positions(Class::Buffer)
            .map(|position| layout.entries[position].tensor.shallow_clone())
            .collect(),
    )
}

/// What a replica has in place of the layout's leaves that are not transient. A forward pass may
/// have put other tensors in its cells.
pub(super) fn of_replica(replica: &dyn Walk<Moves>) -> Result<Vec<tch::Tensor>> {
    let mut leaves = Vec::new();
    each_tensor(replica, |at, leaf| {
        leaves.extend((!at.transient && leaf.tch.defined()).then(|| leaf.tch.shallow_clone()));
        Ok(())
    })?;
    Ok(leaves)
}

fn on_host(buffers: Vec<tch::Tensor>) -> Result<Vec<tch::Tensor>> {
    Ok(buffers
        .iter()
        .map(tch::Tensor::f_detach)
        .collect::<Result<Vec<_>, _>>()?
        .into_device(Cpu)?)
}

/// For each buffer, two sums over the replicas that changed an element: of its new value times
/// their rows, and of their rows. `None` if none changed the buffer.
pub(super) struct Changes(pub Vec<Option<tch::Tensor>>);

impl Changes {
    /// Adds the changes of one replica, whose `leaves` are from [`of_replica`].
    pub fn add(
        &mut self,
        layout: &Layout,
        before: &[tch::Tensor],
        leaves: Vec<tch::Tensor>,
        rows: usize,
    ) -> Result<()> {
        let changed_shape = || {
            let message = "a forward pass added, removed or reshaped a buffer, so the replicas' cannot be merged: \
                           mark a cache `#[typetorch(transient)]`";
            Error::new(ErrorKind::Shape, message)
        };
        let entries = || layout.entries.iter().filter(|entry| !entry.transient);
        if entries().count() != leaves.len() {
            return Err(changed_shape());
        }
        let (entries, after): (Vec<_>, Vec<_>) =
            entries().zip(leaves).filter(|(entry, _)| entry.class == Class::Buffer).unzip();
        for (((entry, after), before), total) in
            entries.iter().zip(on_host(after)?).zip(before).zip(&mut self.0)
        {
            if inspect(&after)?.sizes() != inspect(before)?.sizes() {
                return Err(changed_shape().at(&entry.path));
            }
            if !after.f_equal(before)? {
                let kept = after.f_eq_tensor(before)?;
                let weights = number::mul(&wide(&kept.f_logical_not()?)?, (rows as f64).into())?;
                let values =
                    number::masked_fill(&wide(&after)?, &kept, 0.into())?.f_mul(&weights)?;
                let change = tch::Tensor::f_stack(&[values, weights], 0)?.f_contiguous()?;
                *total = Some(
                    total
                        .take()
                        .map_or(Ok(change.shallow_clone()), |total| total.f_add(&change))?,
                );
            }
        }
        Ok(())
    }

    /// Adds the other ranks' changes, in one exchange.
    pub fn sum_over(&self, world: &World) -> Result<()> {
        let totals =
            self.0.iter().flatten().map(|total| total.f_view(-1)).collect::<Result<Vec<_>, _>>()?;
        if world.size() == 1 || totals.is_empty() {
            return Ok(());
        }
        let flat = tch::Tensor::f_cat(&totals, 0)?;
        world.exchange(|collective| collective.sum(&[vec![&flat]]))?;
        let lengths: Vec<_> = totals.iter().map(|total| total.numel() as i64).collect();
        queue_copies(
            &totals.into_iter().zip(flat.f_split_with_sizes(lengths, 0)?).collect::<Vec<_>>(),
        )
    }

    /// Writes the means into the model's buffers. `rows` is the whole batch's.
    pub fn apply(&self, layout: &Layout, before: &[tch::Tensor], rows: f64) -> Result<()> {
        for ((position, before), total) in layout.positions(Class::Buffer).zip(before).zip(&self.0)
        {
            let Some(total) = total else { continue };
            let (values, weights) = (total.f_get(0)?, total.f_get(1)?);
            // An infinite old value that every replica replaced must not come in as infinity times 0.
            let others = number::subtract_from(&weights, rows.into())?;
            let kept = number::masked_fill(&wide(before)?, &others.f_logical_not()?, 0.into())?
                .f_mul(&others)?;
            let mut after = number::div(&values.f_add(&kept)?, rows.into())?;
            if !before.f_is_floating_point()? {
                after = after.f_round()?;
            }
            let after = before
                .f_where_self(&weights.f_logical_not()?, &after.f_to_kind(before.f_kind()?)?)?;
            assign(&layout.entries[position].tensor, &after)?;
        }
        Ok(())
    }
}

fn wide(tensor: &tch::Tensor) -> Result<tch::Tensor> {
    Ok(tensor.f_to_kind(Kind::Double)?)
}
