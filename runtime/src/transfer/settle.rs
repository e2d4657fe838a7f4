//! Makes retagged leaves true to their types: collect, plan, transfer, commit.

use std::ops::Range;

use smallvec::SmallVec;

use super::batch::{self, Job};
use super::joint::Joint;
use super::plan::{Item, Plan};
use crate::device::AnyDevice;
use crate::dtype;
use crate::error::{Error, Result};
use crate::sys::inspect::inspect;
use crate::sys::stream::Event;
use crate::sys::{autograd, backend, frozen};
use crate::tree::{Order, Role};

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
    gradients.extend(
        items
            .iter()
            .filter(|item| brings_gradient(item))
            .map(|item| (item.leaf, item.tensor.grad())),
    );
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
        let maybe_frozen = item.order.role == Role::Raw && !item.facts.trainable;
        if let Some(result) = result
            && maybe_frozen
            && frozen::is_marked(item.tensor)?
        {
            frozen::mark(result)?;
        }
    }
    Ok(results)
}

fn brings_gradient(item: &Item<'_>) -> bool {
    item.facts.has_gradient && !item.linked && item.order.kind.is_none_or(dtype::is_float)
}

fn carry_out(items: &[Item<'_>], plan: Plan) -> Result<Results, Fault> {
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
    let spans = joints.iter().filter_map(|joint| Some((joint.leader(), joint.span.as_ref()?)));
    let spans =
        spans.map(|(leader, span)| Ok((leader, inspect(span)?))).collect::<Result<Vec<_>>>()?;

    let mut jobs = SmallVec::<[Job<'_>; 4]>::with_capacity(plan.dense.len() + spans.len());
    let dense =
        plan.dense.iter().map(|&index| (index, &items[index].facts, items[index].trainable()));
    for (index, facts, trainable) in
        dense.chain(spans.iter().map(|(leader, facts)| (*leader, facts, false)))
    {
        let Order { device, kind, .. } = items[index].order;
        jobs.push(Job::of_tensor(facts, device, kind, trainable).map_err(blame(index))?);
    }
    let mut copies = batch::run(&jobs)?.into_iter();

    let mut results: Results = items.iter().map(|_| None).collect();
    for &index in &plan.dense {
        results[index] = copies.next();
    }
    for joint in &joints {
        let copied = joint.span.as_ref().and_then(|_| copies.next());
        joint.finish(items, copied, &mut results).map_err(blame(joint.leader()))?;
    }
    for &index in &plan.other {
        results[index] = Some(copy_with_libtorch(&items[index]).map_err(blame(index))?);
    }
    for (handle, original) in plan.ties {
        results[handle] = results[original].as_ref().map(tch::Tensor::shallow_clone);
    }
    if !(joints.is_empty() && plan.other.is_empty()) {
        devices.into_iter().try_for_each(|device| Event::now(device)?.wait())?;
    }
    Ok(results)
}

fn copy_with_libtorch(item: &Item<'_>) -> Result<tch::Tensor> {
    let copy = |tensor: &tch::Tensor| -> Result<_> {
        Ok(tensor.f_to_device_(item.order.device.into(), item.target_kind()?, false, true)?)
    };
    if item.linked {
        return copy(item.tensor);
    }
    Ok(copy(&item.tensor.f_detach()?)?.f_set_requires_grad(item.trainable())?)
}
