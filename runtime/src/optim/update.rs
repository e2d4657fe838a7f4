//! One step: check every parameter, allocate what is needed, and only then write.

use std::{hash::BuildHasher, ops::Range};

use rustc_hash::FxBuildHasher;

use super::builder::expect_non_negative;
use super::kernels::{Operands, Updates};
use super::pairing::{Pairing, expect_alike};
use super::state::{OptimizerState, ParamState, Treatment};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::fused::{Hyperparameters, Method};
use crate::sys::inspect::{TensorMeta, inspect, prefetch};
use crate::sys::note::{Note, Summed};
use crate::sys::{autograd, hollow};
use crate::tree::{LeafRef, each_tensor_mut};
use crate::{Parameters, Tensor, dtype, no_grad};

/// On a model of small tensors, reading their metadata misses the cache and takes longer than the
/// arithmetic. So it is fetched ahead, for this many parameters at a time.
const AHEAD: usize = 64;

/// A parameter that has a gradient to step on.
struct Pending<'a> {
    leaf: LeafRef<'a>,
    meta: TensorMeta<'a>,
    gradient: tch::Tensor,
    /// The positions of its slot and of its rule.
    slot: usize,
    rule: usize,
}

/// The slot of a parameter that another rank has, and its note if that rank steps it.
type Elsewhere<'a> = (usize, Option<&'a Note>);

impl OptimizerState {
    pub fn step<M: Parameters + ?Sized>(&mut self, model: &mut M) -> Result<()> {
        let lr = self.lr.get();
        expect_non_negative("learning rate", lr)?;
        let (pending, elsewhere) = self.find_pending(model)?;
        let started = self.start_states(&pending)?;
        let steps = no_grad(|| self.update(&pending, &started, lr))?;

        let settings = FxBuildHasher.hash_one((lr.to_bits(), &self.settings.json, self.is_loaded));
        for (slot, stepped) in elsewhere {
            stepped.inspect(|note| note.set_stepped(settings));
            // An optimizer that is older than the sharding has that state too, which is now stale.
            (self.slots[slot].layout.elsewhere, self.slots[slot].state) = (true, None);
        }
        prefetch(self.slots.iter().flat_map(|slot| &slot.state).map(|state| state.step.0.as_tch()));
        for ((pending, started), step) in pending.iter().zip(started).zip(steps) {
            let state = &mut self.slots[pending.slot].state;
            *state = started.or(state.take());
            state.as_ref().expect("it has been stepped").step.set(step)?;
            pending.meta.note().inspect(|note| note.set_stepped(settings));
            if let Some(note) = pending.meta.note().filter(|note| note.summed() == Summed::SoFar) {
                note.set_summed(Summed::Whole);
            }
        }
        Ok(())
    }

    /// The parameters to step, and those that other ranks have.
    fn find_pending<'a, M: Parameters + ?Sized>(
        &self,
        model: &'a mut M,
    ) -> Result<(Vec<Pending<'a>>, Vec<Elsewhere<'a>>)> {
        let (mut pairing, mut pending) = (Pairing::new(self), Vec::with_capacity(self.slots.len()));
        let (mut first_trainable, mut elsewhere) = (None, Vec::new());
        each_tensor_mut(model, |at, leaf| {
            let leaf = leaf.into_ref();
            let Some((slot, mut meta)) = pairing.slot(at, leaf)? else { return Ok(()) };
            if let Some(note) = meta.note() {
                note.set_independent();
                note.expect_shown().and_then(|()| note.expect_no_lost_gradient())?;
            }
            let gradient = autograd::gradient(leaf.tch, &meta)?;
            let (Treatment::Train(rule), true) = (self.slots[slot].treatment, meta.trainable)
            else {
                return Ok(());
            };
            first_trainable.get_or_insert(slot);
            if meta.is_elsewhere() {
                elsewhere.push((slot, meta.note().filter(|note| note.summed() == Summed::Whole)));
                return Ok(());
            }
            if meta.hollow && gradient.is_some() {
                hollow::wake(leaf.tch)?;
                meta = inspect(leaf.tch)?;
            }
            pending.extend(gradient.map(|gradient| Pending { leaf, meta, gradient, slot, rule }));
            Ok(())
        })?;
        pairing.finish()?;
        if !pending.is_empty() || elsewhere.iter().any(|(_, stepped)| stepped.is_some()) {
            return Ok((pending, elsewhere));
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

    /// The tensors that a step reads for a parameter, beside the parameter itself.
    fn operands<'a>(&'a self, pending: &'a Pending<'_>) -> impl Iterator<Item = &'a tch::Tensor> {
        let state = self.slots[pending.slot].state.iter();
        let buffers = state.clone().flat_map(ParamState::buffers).map(Tensor::as_tch);
        buffers.chain(state.map(|state| state.step.0.as_tch())).chain([&pending.gradient])
    }

    fn blame(&self, pending: &Pending<'_>) -> impl Fn(Error) -> Error {
        let path = &self.slots[pending.slot].path;
        move |error| error.at(path)
    }

    /// New state for each parameter that has none yet, or none for the dtype that it now has.
    fn start_states(&self, pending: &[Pending<'_>]) -> Result<Vec<Option<ParamState>>> {
        let start = |pending: &Pending<'_>| {
            let (old, rule) =
                (self.slots[pending.slot].state.as_ref(), &self.settings.rules[pending.rule]);
            if old.is_some_and(|old| old.suits(&pending.meta)) {
                return Ok(None);
            }
            expect_updatable(&pending.meta, rule.method, &inspect(&pending.gradient)?)?;
            for buffer in old.iter().flat_map(|old| old.buffers()) {
                expect_alike(
                    (pending.leaf, &pending.meta),
                    (buffer.device(), &inspect(buffer.as_tch())?),
                )?;
            }
            ParamState::for_parameter(pending.leaf, rule, old).map(Some)
        };
        let started = pending.iter().map(|pending| start(pending).map_err(self.blame(pending)));
        ParamState::pack_small(started.collect::<Result<_>>()?)
    }

    /// Writes the parameters and their state. Returns the number of the step that each has taken.
    fn update(
        &self,
        pending: &[Pending<'_>],
        started: &[Option<ParamState>],
        lr: f64,
    ) -> Result<Vec<i64>> {
        let (mut updates, mut steps) = (Updates::default(), Vec::with_capacity(pending.len()));
        let mut operands = Operands::new();
        let (overlaps, mut groups) = (overlapping(pending)?, pending.chunks(AHEAD));
        for (index, ((pending, started), overlaps)) in
            pending.iter().zip(started).zip(overlaps).enumerate()
        {
            if index % AHEAD == 0 {
                prefetch(groups.next().into_iter().flatten().flat_map(|next| self.operands(next)));
            }
            let state = started
                .as_ref()
                .or(self.slots[pending.slot].state.as_ref())
                .expect("it is started");
            let mut add = || {
                let (rule, gradient) =
                    (self.settings.rules[pending.rule], inspect(&pending.gradient)?);
                expect_updatable(&pending.meta, rule.method, &gradient)?;
                operands.clear();
                operands.extend([(pending.leaf.tch, pending.meta), (&pending.gradient, gradient)]);
                for buffer in state.buffers() {
                    let state = inspect(buffer.as_tch())?;
                    expect_alike((pending.leaf, &pending.meta), (buffer.device(), &state))?;
                    operands.push((buffer.as_tch(), state));
                }
                let step = next_step(state.step.get())?;
                steps.push(step);
                updates.add(
                    &operands,
                    (pending.rule, Hyperparameters { lr: lr * rule.lr, ..rule }),
                    step,
                    overlaps,
                )
            };
            add().map_err(self.blame(pending))?;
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

fn expect_updatable(
    parameter: &TensorMeta<'_>,
    method: Method,
    gradient: &TensorMeta<'_>,
) -> Result<()> {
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
fn overlapping(pending: &[Pending<'_>]) -> Result<Vec<bool>> {
    let span = |(pending, index): (&Pending<'_>, usize)| {
        let Range { start, end } = pending.meta.addresses()?;
        Ok((start as i64..end as i64, index))
    };
    let mut overlaps = vec![false; pending.len()];
    let spans = pending.iter().zip(0..).map(span).collect::<Result<_>>()?;
    crate::transfer::sweep(spans, |a, b| (overlaps[a], overlaps[b]) = (true, true));
    Ok(overlaps)
}
