//! One step: check everything, then hand the parameters to the fused kernels in few batches.

use std::{collections::hash_map::Entry, ops::Range};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::builder::expect_non_negative;
use super::pairing::{Pairing, expect_alike};
use super::state::{Duty, History, State};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::fused::{Batch, Method, Rule};
use crate::sys::inspect::{Facts, inspect};
use crate::sys::{autograd, bytes};
use crate::tree::each_tensor_mut;
use crate::{Parameters, dtype, no_grad};

/// A parameter, its gradient and its state.
type Operands<T> = SmallVec<[T; 4]>;

/// A parameter that is to be updated.
struct Due<'m> {
    parameter: &'m tch::Tensor,
    gradient: tch::Tensor,
    /// The positions of its slot and of its rule.
    slot: usize,
    rule: usize,
    /// The number of this step, counted from 1.
    step: i64,
    addresses: Range<usize>,
}

impl State {
    pub fn step<M: Parameters + ?Sized>(&mut self, model: &mut M) -> Result<()> {
        let lr = self.lr.get();
        expect_non_negative("learning rate", lr)?;
        let due = self.collect(model)?;
        no_grad(|| self.update(&due, lr))?;

        let counts: Vec<_> = due.iter().map(|due| self.history(due).step.0.as_tch()).collect();
        for (due, count) in due.iter().zip(bytes::host_bytes_mut(&counts)?) {
            count.expect("each count has its own memory").copy_from_slice(&due.step.to_ne_bytes());
        }
        Ok(())
    }

    /// The parameters that are due, if all of them can be updated.
    fn collect<'m, M: Parameters + ?Sized>(&mut self, model: &'m mut M) -> Result<Vec<Due<'m>>> {
        let mut pairing = Pairing::new(self);
        let (mut due, mut started) = (Vec::with_capacity(self.slots.0.len()), Vec::new());
        each_tensor_mut(model, |at, leaf| {
            let Some((slot, facts)) = pairing.slot(at, leaf.as_ref())? else { return Ok(()) };
            let history = self.slots.0[slot].history.as_ref();
            for buffer in history.into_iter().flat_map(History::buffers) {
                expect_alike(
                    (leaf.as_ref(), &facts),
                    (buffer.device(), &inspect(buffer.as_tch())?),
                )?;
            }
            if let Duty::Train(rule) = self.slots.0[slot].duty
                && facts.trainable
                && facts.has_gradient
            {
                let gradient = leaf.tch.f_grad()?;
                expect_updatable(&facts, &gradient, self.settings.rules[rule].method)?;
                let step = history.map_or(Ok(1), next_step)?;
                if history.is_none() {
                    started.push((slot, History::new(leaf.as_ref(), &self.settings.rules[rule])?));
                }
                let addresses = facts.addresses()?;
                due.push(Due { parameter: leaf.tch, gradient, slot, rule, step, addresses });
            }
            Ok(())
        })?;
        pairing.finish()?;
        for (slot, history) in started {
            self.slots.0[slot].history = Some(history);
        }
        Ok(due)
    }

    fn history(&self, due: &Due<'_>) -> &History {
        self.slots.0[due.slot].history.as_ref().expect("a parameter that is due has state")
    }

    fn operands<'a>(&'a self, due: &'a Due<'_>) -> Operands<&'a tch::Tensor> {
        let buffers = self.history(due).buffers().map(|buffer| buffer.as_tch());
        [due.parameter, &due.gradient].into_iter().chain(buffers).collect()
    }

    fn update(&self, due: &[Due<'_>], lr: f64) -> Result<()> {
        let rule = |due: &Due<'_>| {
            let rule = self.settings.rules[due.rule];
            Rule { lr: lr * rule.lr, ..rule }
        };
        let (mut batches, mut singles) = (FxHashMap::default(), Vec::new());
        for (due, overlaps) in due.iter().zip(overlapping(due)) {
            if due.addresses.is_empty() {
                continue;
            }
            let facts = inspect_all(self.operands(due))?;
            let (kind, device) = (facts[0].kind()?, facts[0].device()?);
            let batch = match batches.entry((due.rule, due.step, kind, device)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Batch::new(rule(due), due.step, kind, device)?),
            };
            if overlaps || !batch.push(&facts) {
                singles.push(due);
            }
        }
        batches.into_values().try_for_each(Batch::run)?;
        singles.into_iter().try_for_each(|due| {
            update_alone(&self.operands(due), rule(due), due.step)
                .map_err(|error| error.at(&self.slots.0[due.slot].path))
        })
    }
}

fn inspect_all<'a>(
    tensors: impl IntoIterator<Item = &'a tch::Tensor>,
) -> Result<Operands<Facts<'a>>> {
    let mut facts = Operands::new();
    for tensor in tensors {
        facts.push(inspect(tensor)?);
    }
    Ok(facts)
}

fn next_step(history: &History) -> Result<i64> {
    let bytes = inspect(history.step.0.as_tch())?.host_bytes()?;
    let taken = i64::from_ne_bytes(bytes.try_into().expect("a count is one i64"));
    if (0..i64::MAX).contains(&taken) {
        return Ok(taken + 1);
    }
    let message =
        format!("its step count is {taken}, so the state was loaded from a damaged checkpoint");
    Err(Error::new(ErrorKind::Invalid, message))
}

fn expect_updatable(parameter: &Facts<'_>, gradient: &tch::Tensor, method: Method) -> Result<()> {
    let (own, kind) = (inspect(gradient)?, parameter.kind()?);
    let mut axes = parameter.sizes().iter().zip(parameter.strides());
    let fault = if !dtype::is_float(kind) {
        format!("the optimizers update f16, bf16, f32 and f64, not {}", dtype::name(kind))
    } else if !parameter.strided {
        "the optimizers update only dense parameters: make it from `to_dense()`".into()
    } else if !parameter.dense && axes.any(|(&size, &stride)| size > 1 && stride == 0) {
        "several of its elements are one, as after `expand`: make it from a `clone()`".into()
    } else if (own.sizes(), own.kind()?, own.device()?)
        != (parameter.sizes(), kind, parameter.device()?)
    {
        "its gradient has another shape, dtype or device than it has: clear the gradient".into()
    } else if !own.strided && gradient.is_sparse() && method != Method::Sgd {
        format!("{method:?} takes no sparse gradient: use `Sgd`, or turn off the layer's `sparse`")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Invalid, fault))
}

/// Which parameters share memory with another, such as a weight and a parameter made from its
/// transpose. Those are updated one after the other, as in PyTorch.
fn overlapping(due: &[Due<'_>]) -> Vec<bool> {
    let mut order: Vec<_> = due.iter().map(|due| due.addresses.start).zip(0..).collect();
    order.sort_unstable();
    let mut overlaps = vec![false; due.len()];
    let (mut end, mut furthest) = (0, 0);
    for (start, index) in order {
        if start < end {
            (overlaps[index], overlaps[furthest]) = (true, true);
        }
        if due[index].addresses.end > end {
            (end, furthest) = (due[index].addresses.end, index);
        }
    }
    overlaps
}

/// Updates one parameter whose operands the kernel may not be able to take as they are.
fn update_alone(operands: &[&tch::Tensor], rule: Rule, step: i64) -> Result<()> {
    let facts = inspect_all(operands.iter().copied())?;
    let (own, device) = (facts[0].kind()?, facts[0].device()?);
    let kind = rule.working_kind(own, device);
    // Tensors that are all laid out alike, as in channels-last, can be updated as vectors.
    let in_place =
        kind == own && facts.iter().all(|f| f.dense && f.strides() == facts[0].strides());
    let stand_in = |(tensor, facts): (&&tch::Tensor, &Facts<'_>)| -> Result<tch::Tensor> {
        if in_place {
            return facts.flat();
        }
        let mut copy = tch::Tensor::f_empty(facts.sizes(), (kind, device.into()))?;
        copy.f_copy_(&tensor.f_to_dense(None, false)?)?;
        Ok(copy)
    };
    let stand_ins = operands.iter().zip(&facts).map(stand_in).collect::<Result<Vec<_>>>()?;

    let mut batch = Batch::new(rule, step, kind, device)?;
    assert!(batch.push(&inspect_all(&stand_ins)?), "contiguous stand-ins suit the kernel");
    batch.run()?;
    if in_place {
        return autograd::mark_written(operands[0]);
    }
    let mut written = operands.iter().zip(&stand_ins).enumerate().filter(|(index, _)| *index != 1);
    written.try_for_each(|(_, (tensor, values))| Ok(tensor.f_detach()?.f_copy_(values)?))
}
