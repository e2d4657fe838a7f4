//! One step: check every parameter, allocate what is needed, and only then write.

use std::ops::Range;

use super::builder::expect_non_negative;
use super::kernels::{Operands, Updates};
use super::pairing::{Pairing, expect_alike};
use super::state::{Duty, History, State};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::autograd;
use crate::sys::fused::{Method, Rule};
use crate::sys::inspect::{Facts, inspect};
use crate::sys::note::Summed;
use crate::tree::{LeafRef, each_tensor_mut};
use crate::{Parameters, dtype, no_grad};

/// A parameter that has a gradient to step on.
struct Due<'a> {
    leaf: LeafRef<'a>,
    facts: Facts<'a>,
    gradient: tch::Tensor,
    /// The positions of its slot and of its rule.
    slot: usize,
    rule: usize,
}

impl State {
    pub fn step<M: Parameters + ?Sized>(&mut self, model: &mut M) -> Result<()> {
        let lr = self.lr.get();
        expect_non_negative("learning rate", lr)?;
        let due = self.find_due(model)?;
        let started = self.start_histories(&due)?;
        let steps = no_grad(|| self.update(&due, &started, lr))?;

        for ((due, started), step) in due.iter().zip(started).zip(steps) {
            let history = &mut self.slots[due.slot].history;
            *history = started.or(history.take());
            history.as_ref().expect("it has been stepped").step.set(step)?;
            if let Some(note) = due.facts.note().filter(|note| note.summed() == Summed::SoFar) {
                note.set_summed(Summed::Whole);
            }
        }
        Ok(())
    }

    fn find_due<'a, M: Parameters + ?Sized>(&self, model: &'a mut M) -> Result<Vec<Due<'a>>> {
        let (mut pairing, mut due) = (Pairing::new(self), Vec::with_capacity(self.slots.len()));
        let mut first_trainable = None;
        each_tensor_mut(model, |at, leaf| {
            let leaf = LeafRef { tch: leaf.tch, device: leaf.device, spec: leaf.spec };
            let Some((slot, facts)) = pairing.slot(at, leaf)? else { return Ok(()) };
            if let Some(note) = facts.note() {
                note.set_independent();
                note.expect_shown().and_then(|()| note.expect_no_lost_gradient())?;
            }
            let gradient = autograd::gradient(leaf.tch, &facts)?;
            let (Duty::Train(rule), true) = (self.slots[slot].duty, facts.trainable) else {
                return Ok(());
            };
            first_trainable.get_or_insert(slot);
            due.extend(gradient.map(|gradient| Due { leaf, facts, gradient, slot, rule }));
            Ok(())
        })?;
        pairing.finish()?;
        if !due.is_empty() {
            return Ok(due);
        }
        let (message, path) = match first_trainable {
            Some(slot) => (
                "it has no gradient, and nor has any other parameter: call `backward` first, on a loss that \
                 comes from this model and not from a copy of it",
                &*self.slots[slot].path,
            ),
            None => ("every parameter is frozen or excluded, so there is nothing to step", ""),
        };
        Err(Error::new(ErrorKind::Invalid, message).at(path))
    }

    fn blame(&self, due: &Due<'_>) -> impl Fn(Error) -> Error {
        let path = &self.slots[due.slot].path;
        move |error| error.at(path)
    }

    /// New state for each parameter that has none yet, or none for the dtype that it now has.
    fn start_histories(&self, due: &[Due<'_>]) -> Result<Vec<Option<History>>> {
        let start = |due: &Due<'_>| {
            let (old, rule) =
                (self.slots[due.slot].history.as_ref(), &self.settings.rules[due.rule]);
            expect_updatable(&due.facts, rule.method, &inspect(&due.gradient)?)?;
            if old.is_some_and(|old| old.suits(&due.facts)) {
                return Ok(None);
            }
            for buffer in old.iter().flat_map(|old| old.buffers()) {
                expect_alike(
                    (due.leaf, &due.facts),
                    (buffer.device(), &inspect(buffer.as_tch())?),
                )?;
            }
            History::for_parameter(due.leaf, rule, old).map(Some)
        };
        let started = due.iter().map(|due| start(due).map_err(self.blame(due)));
        History::pack_small(started.collect::<Result<_>>()?)
    }

    /// Writes the parameters and their state. Returns the number of the step that each has taken.
    fn update(&self, due: &[Due<'_>], started: &[Option<History>], lr: f64) -> Result<Vec<i64>> {
        let (mut updates, mut steps) = (Updates::default(), Vec::with_capacity(due.len()));
        for ((due, started), overlaps) in due.iter().zip(started).zip(overlapping(due)?) {
            let history =
                started.as_ref().or(self.slots[due.slot].history.as_ref()).expect("it is started");
            let mut add = || {
                let mut operands = Operands::new();
                operands
                    .extend([(due.leaf.tch, due.facts), (&due.gradient, inspect(&due.gradient)?)]);
                for buffer in history.buffers() {
                    let state = inspect(buffer.as_tch())?;
                    expect_alike((due.leaf, &due.facts), (buffer.device(), &state))?;
                    operands.push((buffer.as_tch(), state));
                }
                let (rule, step) = (self.settings.rules[due.rule], next_step(history.step.get())?);
                steps.push(step);
                updates.add(
                    &operands,
                    (due.rule, Rule { lr: lr * rule.lr, ..rule }),
                    step,
                    overlaps,
                )
            };
            add().map_err(self.blame(due))?;
        }
        updates.run()?;
        Ok(steps)
    }
}

fn next_step(taken: i64) -> Result<i64> {
    if (0..i64::MAX).contains(&taken) {
        return Ok(taken + 1);
    }
    let message =
        format!("its step count is {taken}, so the state was loaded from a damaged checkpoint");
    Err(Error::new(ErrorKind::Invalid, message))
}

fn expect_updatable(parameter: &Facts<'_>, method: Method, gradient: &Facts<'_>) -> Result<()> {
    parameter.expect_writable()?;
    let kind = parameter.kind()?;
    let mut axes = parameter.sizes().iter().zip(parameter.strides());
    let fault = if !dtype::is_float(kind) {
        format!("the optimizers update f16, bf16, f32 and f64, not {}", dtype::name(kind))
    } else if !parameter.strided {
        "the optimizers update only dense parameters: make it from `to_dense()`".into()
    } else if !parameter.dense && axes.any(|(&size, &stride)| size > 1 && stride == 0) {
        "several of its elements are one, as after `expand`: make it from a `clone()`".into()
    } else if (gradient.sizes(), gradient.kind()?, gradient.device()?)
        != (parameter.sizes(), kind, parameter.device()?)
    {
        "its gradient has another shape, dtype or device than it has: clear the gradient".into()
    } else if !gradient.strided && method != Method::Sgd {
        format!("{method:?} takes no sparse gradient: use `Sgd`, or turn off the layer's `sparse`")
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorKind::Invalid, fault))
}

/// Which parameters share memory with another, such as a weight and a parameter made from its
/// transpose. Those are updated one after the other, as in PyTorch.
fn overlapping(due: &[Due<'_>]) -> Result<Vec<bool>> {
    let span = |(due, index): (&Due<'_>, usize)| {
        let Range { start, end } = due.facts.addresses()?;
        Ok((start as i64..end as i64, index))
    };
    let mut overlaps = vec![false; due.len()];
    let spans = due.iter().zip(0..).map(span).collect::<Result<_>>()?;
    crate::transfer::sweep(spans, |a, b| (overlaps[a], overlaps[b]) = (true, true));
    Ok(overlaps)
}
