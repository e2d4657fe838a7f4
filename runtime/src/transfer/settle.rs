//! Makes retagged leaves true to their types: collect, plan, transfer, commit.

use std::ops::Range;

use smallvec::SmallVec;

use super::batch::{self, Copies, Job};
use super::joint::Joint;
use super::plan::{Item, Plan};
use super::{overflow, strided};
use crate::device::AnyDevice;
use crate::dtype;
use crate::error::{Error, Result};
use crate::sys::inspect::inspect;
use crate::sys::{autograd, backend, frozen, note, stream};
use crate::tree::Order;

/// An error, with the positions of the leaves that it is about. The caller knows their paths.
pub(crate) struct Fault {
    pub leaves: Vec<usize>,
    pub error: Error,
}

impl Fault {
    pub(super) fn at(leaf: usize, error: Error) -> Self {
        Self { leaves: vec![leaf], error }
    }
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { leaves: Vec::new(), error }
    }
}

/// The new tensor for each item; `None` for one that is kept.
type Results = SmallVec<[Option<tch::Tensor>; 4]>;

/// Replaces each of `leaves` as its order says, or none of them.
///
/// `values` are the ranges of leaves that belong to one value each. Ties hold within a value, and
/// values are independent of each other.
pub(crate) fn settle(
    leaves: &mut [&mut tch::Tensor],
    orders: &[Order],
    values: &[Range<usize>],
) -> Result<(), Fault> {
    let results = transfer(leaves, orders, values)?;
    for (leaf, result) in leaves.iter_mut().zip(results) {
        if let Some(result) = result {
            **leaf = result;
        }
    }
    Ok(())
}

fn transfer(
    leaves: &[&mut tch::Tensor],
    orders: &[Order],
    values: &[Range<usize>],
) -> Result<Results, Fault> {
    let item = |leaf: usize, tensor| {
        Item::new(leaf, tensor, orders[leaf]).map_err(|error| Fault::at(leaf, error))
    };
    let mut gradients = Vec::new();
    let mut items = SmallVec::<[Item<'_>; 4]>::with_capacity(leaves.len());
    for (leaf, tensor) in leaves.iter().enumerate() {
        items.push(item(leaf, &**tensor)?);
    }
    // Gradients travel as further items, so that their own ties and overlaps hold too.
    for item in items.iter().filter(|item| brings_gradient(item)) {
        let gradient = autograd::gradient(item.tensor, &item.facts)?;
        gradients.extend(gradient.map(|gradient| (item.leaf, gradient)));
    }
    for (leaf, gradient) in &gradients {
        items.push(Item { linked: false, ..item(*leaf, gradient)? });
    }

    let mut plan = Plan::default();
    let gradient_at =
        |leaf: usize| leaves.len() + gradients.partition_point(|(owner, _)| *owner < leaf);
    for value in values {
        plan.add(
            &mut items,
            value.clone().chain(gradient_at(value.start)..gradient_at(value.end)),
        )?;
    }

    let results = carry_out(&items, plan)?;
    for ((leaf, old), new) in gradients.iter().zip(&results[leaves.len()..]) {
        if let Some(owner) = &results[*leaf] {
            let gradient = new.as_ref().unwrap_or(old);
            autograd::set_gradient(owner, Some(gradient))
                .map_err(|error| Fault::at(*leaf, error))?;
        }
    }
    for (item, result) in items.iter().zip(&results) {
        let Some(result) = result else { continue };
        if item.trainable() {
            note::link(result, item.tensor, &item.facts)?;
        } else if item.facts.note().is_some_and(note::Note::is_frozen) {
            frozen::mark(result)?;
        }
    }
    Ok(results)
}

fn brings_gradient(item: &Item<'_>) -> bool {
    item.facts.has_gradient && !item.linked && item.order.kind.is_none_or(dtype::has_gradients)
}

fn carry_out(items: &[Item<'_>], mut plan: Plan) -> Result<Results, Fault> {
    plan.dense.sort_unstable();
    let blame = |index: usize| move |error| Fault::at(items[index].leaf, error);
    let mut devices = SmallVec::<[AnyDevice; 4]>::new();
    for (index, item) in items.iter().enumerate().filter(|(_, item)| !item.order.keep) {
        if !devices.contains(&item.order.device) {
            backend::require(item.order.device).map_err(blame(index))?;
            devices.push(item.order.device);
        }
    }

    let joint = |members: Vec<usize>| {
        let blame = blame(members[0]);
        Joint::new(items, members).map_err(blame)
    };
    let joints = plan.joints.into_iter().map(joint).collect::<Result<Vec<_>, _>>()?;
    // Host tensors with gaps are closed up here, to reach a card with the others.
    let (gapped, other): (Vec<_>, Vec<_>) =
        plan.other.into_iter().partition(|&index| is_gapped_upload(&items[index]));
    let closed_up = gapped.iter().map(|&index| {
        let tensor = items[index].tensor;
        Ok((index, tensor.f_detach()?.f_to_dtype(tensor.f_kind()?, false, true)?))
    });
    let closed_up = closed_up.collect::<Result<Vec<_>>>()?;
    let spans =
        joints.iter().filter_map(|joint| Some((joint.leader(), joint.span.as_ref()?, false)));
    let stand_ins =
        closed_up.iter().map(|(index, dense)| (*index, dense, items[*index].trainable()));
    let stand_ins = stand_ins
        .chain(spans)
        .map(|(index, dense, trainable)| Ok((index, inspect(dense)?, trainable)));
    let stand_ins = stand_ins.collect::<Result<Vec<_>>>()?;

    let mut jobs = SmallVec::<[Job<'_>; 4]>::with_capacity(plan.dense.len() + stand_ins.len());
    let dense =
        plan.dense.iter().map(|&index| (index, &items[index].facts, items[index].trainable()));
    for (index, facts, trainable) in
        dense.chain(stand_ins.iter().map(|(index, facts, trainable)| (*index, facts, *trainable)))
    {
        jobs.push(Job::new(facts, items[index].order, trainable).map_err(blame(index))?);
    }
    let Copies { tensors, in_range } = batch::run(&jobs)?;
    let mut copies = tensors.into_iter();

    let mut results: Results = items.iter().map(|_| None).collect();
    for &index in plan.dense.iter().chain(&gapped) {
        results[index] = copies.next();
    }
    for joint in &joints {
        let copied = joint.span.as_ref().and_then(|_| copies.next());
        joint.finish(items, copied, &mut results).map_err(blame(joint.leader()))?;
    }
    for &index in &other {
        results[index] = Some(copy_with_libtorch(&items[index]).map_err(blame(index))?);
    }
    let unchecked =
        (0..items.len()).filter(|index| !in_range || plan.dense.binary_search(index).is_err());
    if !(in_range && joints.is_empty() && other.is_empty()) {
        refuse_overflow(items, &results, unchecked)?;
    }
    for (handle, original) in plan.ties {
        results[handle] = results[original].as_ref().map(tch::Tensor::shallow_clone);
    }
    if !(joints.is_empty() && other.is_empty()) {
        devices.into_iter().try_for_each(stream::finish)?;
    }
    Ok(results)
}

/// Fails if a cast of one of the items at `indices` has made a finite value infinite.
fn refuse_overflow(
    items: &[Item<'_>],
    results: &Results,
    indices: impl Iterator<Item = usize>,
) -> Result<(), Fault> {
    let narrowed = |index: usize| {
        let (item, result) = (&items[index], results[index].as_ref()?);
        overflow::can_overflow(item.facts.kind().ok()?, item.order.kind?).then_some((item, result))
    };
    let narrowed: Vec<_> = indices.filter_map(narrowed).collect();
    let numbers = narrowed.iter().map(|(_, result)| overflow::numbers(result));
    for suspect in overflow::not_finite(&numbers.collect::<Result<Vec<_>>>()?)? {
        let (item, result) = narrowed[suspect];
        overflow::expect_in_range(item.tensor, result)
            .map_err(|error| Fault::at(item.leaf, error))?;
    }
    Ok(())
}

fn is_gapped_upload(item: &Item<'_>) -> bool {
    let from_host = item.facts.device().is_ok_and(AnyDevice::is_cpu);
    from_host && item.order.device.card().is_some() && item.facts.strided && !item.linked
}

fn copy_with_libtorch(item: &Item<'_>) -> Result<tch::Tensor> {
    let copy =
        |tensor: &tch::Tensor| strided::copy_to(tensor, item.order.device, item.target_kind()?);
    if item.linked {
        return copy(item.tensor);
    }
    Ok(copy(&item.tensor.f_detach()?)?.f_set_requires_grad(item.trainable())?)
}
