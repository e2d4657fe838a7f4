//! Copies each tensor to the device and dtype that its new type declares. If a copy fails, nothing
//! is replaced.

use std::ops::Range;

use smallvec::SmallVec;

use super::batch::{self, Job};
use super::leaf::{Item, LeafError};
use super::plan::CopyPlan;
use super::request::Destination;
use super::views::OverlapGroup;
use super::{overflow, strided};
use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::inspect::inspect;
use crate::sys::note::{self, Note};
use crate::sys::{autograd, backend, hollow, stream};

/// The new tensor for each item; `None` for one that is kept.
type Results = SmallVec<Option<tch::Tensor>, 4>;

/// Replaces each of `leaves` with its copy at its destination, or none of them.
///
/// `values` are the ranges of leaves that belong to one value each. Ties hold within a value, and
/// values are independent of each other.
pub(super) fn copy_leaves(
    leaves: &mut [&mut tch::Tensor],
    destinations: &[Destination],
    values: &[Range<usize>],
) -> Result<(), LeafError> {
    let results = copy_with_gradients(leaves, destinations, values)?;
    for (leaf, result) in leaves.iter_mut().zip(results) {
        if let Some(result) = result {
            **leaf = result;
        }
    }
    Ok(())
}

fn copy_with_gradients(
    leaves: &[&mut tch::Tensor],
    destinations: &[Destination],
    values: &[Range<usize>],
) -> Result<Results, LeafError> {
    let mut gradients = Vec::new();
    let mut items = SmallVec::<Item<'_>, 4>::with_capacity(leaves.len());
    for (leaf, tensor) in leaves.iter().enumerate() {
        items.push(Item::new(leaf, tensor, destinations[leaf])?);
    }
    // Gradients travel as further items, so that their own ties and overlaps hold too.
    for item in items.iter().filter(|item| item.meta.has_gradient && item.takes_gradient()) {
        let gradient = autograd::gradient(item.tensor, &item.meta)?;
        gradients.extend(gradient.map(|gradient| (item.leaf, gradient)));
    }
    for (leaf, gradient) in &gradients {
        items.push(Item {
            is_activation: false,
            ..Item::new(*leaf, gradient, destinations[*leaf])?
        });
    }

    let gradient_at =
        |leaf: usize| leaves.len() + gradients.partition_point(|(owner, _)| *owner < leaf);
    let with_gradients = |value: &Range<usize>| {
        value.clone().chain(gradient_at(value.start)..gradient_at(value.end))
    };
    let plan = CopyPlan::new(&mut items, values.iter().map(with_gradients))?;

    let results = copy_items(&items, plan)?;
    for ((leaf, old), new) in gradients.iter().zip(&results[leaves.len()..]) {
        if let Some(owner) = &results[*leaf] {
            let gradient = new.as_ref().unwrap_or(old);
            autograd::set_gradient(owner, Some(gradient))
                .map_err(|error| LeafError::at(*leaf, error))?;
        }
    }
    for (item, result) in items.iter().zip(&results) {
        let Some(result) = result else { continue };
        if item.trainable() {
            note::mark_copy(result, item.tensor, &item.meta)?;
        } else if item.meta.note().is_some_and(Note::is_frozen) {
            Note::of(result)?.set_frozen();
        }
        if let Some(origin) = item.meta.origin_in_file()
            && item.destination.kind.is_none()
            && !item.destination.detached
        {
            hollow::remember(result, origin)?;
        }
    }
    Ok(results)
}

fn copy_items(items: &[Item<'_>], plan: CopyPlan) -> Result<Results, LeafError> {
    let blame = |index: usize| items[index].blame();
    let mut devices = SmallVec::<AnyDevice, 4>::new();
    for (index, item) in items.iter().enumerate().filter(|(_, item)| !item.destination.keep) {
        if !devices.contains(&item.destination.device) {
            backend::require(item.destination.device).map_err(blame(index))?;
            devices.push(item.destination.device);
        }
    }

    let group = |members: Vec<usize>| {
        let blame = blame(members[0]);
        OverlapGroup::new(items, members).map_err(blame)
    };
    let groups = plan.groups.into_iter().map(group).collect::<Result<Vec<_>, _>>()?;
    // Host tensors with gaps are made dense here, to reach a card with the others.
    let (gapped, other): (Vec<_>, Vec<_>) =
        plan.other.into_iter().partition(|&index| is_gapped_upload(&items[index]));
    let compacted = gapped.iter().map(|&index| {
        let tensor = hollow::readable(items[index].tensor)?;
        Ok((index, tensor.f_detach()?.f_to_dtype(tensor.f_kind()?, false, true)?))
    });
    let compacted = compacted.collect::<Result<Vec<_>>>()?;
    let spans =
        groups.iter().filter_map(|group| Some((group.leader(), group.span.as_ref()?, false)));
    let substitutes =
        compacted.iter().map(|(index, dense)| (*index, dense, items[*index].trainable()));
    let substitutes = substitutes
        .chain(spans)
        .map(|(index, dense, trainable)| Ok((index, inspect(dense)?, trainable)));
    let substitutes = substitutes.collect::<Result<Vec<_>>>()?;

    let mut jobs = SmallVec::<Job<'_>, 4>::with_capacity(plan.dense.len() + substitutes.len());
    let dense =
        plan.dense.iter().map(|&index| (index, &items[index].meta, items[index].trainable()));
    for (index, meta, trainable) in
        dense.chain(substitutes.iter().map(|(index, meta, trainable)| (*index, meta, *trainable)))
    {
        jobs.push(Job::new(meta, items[index].destination, trainable).map_err(blame(index))?);
    }
    let (tensors, in_range) = batch::run(&jobs)?;
    let mut copies = tensors.into_iter();

    let mut results: Results = items.iter().map(|_| None).collect();
    for &index in plan.dense.iter().chain(&gapped) {
        results[index] = copies.next();
    }
    for group in &groups {
        let copied = group.span.as_ref().and_then(|_| copies.next());
        group.finish(items, copied, &mut results).map_err(blame(group.leader()))?;
    }
    for &index in &other {
        results[index] = Some(copy_with_libtorch(&items[index]).map_err(blame(index))?);
    }
    let unchecked =
        (0..items.len()).filter(|index| !in_range || plan.dense.binary_search(index).is_err());
    if !(in_range && groups.is_empty() && other.is_empty()) {
        refuse_overflow(items, &results, unchecked)?;
    }
    for (handle, original) in plan.ties {
        results[handle] = results[original].as_ref().map(tch::Tensor::shallow_clone);
    }
    if !(groups.is_empty() && other.is_empty()) {
        devices.into_iter().try_for_each(stream::finish)?;
    }
    Ok(results)
}

/// Fails if a cast of one of the items at `indices` has made a finite value infinite.
fn refuse_overflow(
    items: &[Item<'_>],
    results: &Results,
    indices: impl Iterator<Item = usize>,
) -> Result<(), LeafError> {
    let narrowed = |index: usize| {
        let (item, result) = (&items[index], results[index].as_ref()?);
        let is_made = || inspect(result).is_ok_and(|meta| !meta.hollow);
        (overflow::can_overflow(item.meta.kind().ok()?, item.destination.kind?) && is_made())
            .then_some((item, result))
    };
    let narrowed: Vec<_> = indices.filter_map(narrowed).collect();
    for suspect in overflow::not_finite(&Vec::from_iter(narrowed.iter().map(|pair| pair.1)))? {
        let (item, result) = narrowed[suspect];
        overflow::expect_in_range(&hollow::readable(item.tensor)?, result).map_err(item.blame())?;
    }
    Ok(())
}

fn is_gapped_upload(item: &Item<'_>) -> bool {
    let from_host = item.meta.device().is_ok_and(AnyDevice::is_cpu);
    from_host
        && item.destination.device.card().is_some()
        && item.meta.strided
        && !item.is_activation
}

fn copy_with_libtorch(item: &Item<'_>) -> Result<tch::Tensor> {
    let copy = |tensor: &tch::Tensor| {
        strided::copy_to(tensor, item.destination.device, item.target_kind()?)
    };
    if item.is_activation {
        return copy(item.tensor);
    }
    Ok(copy(&hollow::readable(item.tensor)?.f_detach()?)?.f_set_requires_grad(item.trainable())?)
}
