//! One step: check everything, then hand the parameters to the fused kernels in few batches.

use std::{cell::Cell, collections::hash_map::Entry, ops::Range};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::builder::expect_non_negative;
use super::pairing::{Pairing, expect_alike};
use super::state::{Duty, History, Slot, State};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::autograd;
use crate::sys::fused::{Batch, Checked, Method, Rule, counter, inspect_gradient};
use crate::sys::inspect::{Facts, inspect};
use crate::tree::{LeafRef, each_tensor_mut};
use crate::{Parameters, Tensor, dtype, no_grad};

/// A parameter, its gradient and its state.
type Operands<T> = SmallVec<[T; 4]>;

/// A parameter that is to be updated.
///
/// Reading a tensor's metadata misses the cache, and on a model of small tensors that takes longer
/// than the arithmetic. So each is read once, and this keeps what the update needs.
struct Due<'a> {
    parameter: &'a tch::Tensor,
    /// The positions of its slot and of its rule.
    slot: usize,
    rule: usize,
    /// The number of this step, counted from 1.
    step: i64,
    addresses: Range<usize>,
    source: Source<'a>,
}

/// Where a parameter's state is.
enum Source<'a> {
    /// In its slot. The operands are `checked` if the kernel can take them as they are.
    Kept { history: &'a History, count: &'a Cell<i64>, checked: Option<Checked<'a>> },
    /// Made for this step, and yet to be put in its slot.
    Started(Box<History>),
}

impl Due<'_> {
    fn alone(&self, rule: Rule) -> Result<Alone> {
        let history = match &self.source {
            Source::Kept { history, .. } => *history,
            Source::Started(history) => history,
        };
        let (gradient, buffers) = (self.parameter.f_grad()?, history.buffers().map(Tensor::as_tch));
        let operands = [self.parameter, &gradient].into_iter().chain(buffers);
        Alone::new(operands.map(tch::Tensor::shallow_clone).collect(), rule)
    }
}

impl State {
    pub fn step<M: Parameters + ?Sized>(&mut self, model: &mut M) -> Result<()> {
        let lr = self.lr.get();
        expect_non_negative("learning rate", lr)?;
        let (mut pairing, mut due) = (Pairing::new(self), Vec::with_capacity(self.slots.0.len()));
        each_tensor_mut(model, |at, leaf| {
            let leaf = LeafRef { tch: leaf.tch, device: leaf.device, spec: leaf.spec };
            if let Some((slot, facts)) = pairing.slot(at, leaf)? {
                due.extend(self.examine(slot, leaf, facts)?);
            }
            Ok(())
        })?;
        pairing.finish()?;
        no_grad(|| self.update(&due, lr))?;

        let mut started = Vec::new();
        for Due { slot, step, source, .. } in due {
            match source {
                Source::Kept { count, .. } => count.set(step),
                Source::Started(history) => started.push((slot, *history)),
            }
        }
        for (slot, history) in started {
            self.slots.0[slot].history.insert(history).step = 1.into();
        }
        Ok(())
    }

    /// Checks a parameter against its slot, and says what to do if it is due.
    fn examine<'a>(
        &'a self,
        slot: usize,
        leaf: LeafRef<'a>,
        facts: Facts<'a>,
    ) -> Result<Option<Due<'a>>> {
        let Slot { duty, history, .. } = &self.slots.0[slot];
        // The second operand stands in for the gradient until that is read.
        let mut operands = Operands::from_slice(&[facts, facts]);
        for buffer in history.iter().flat_map(History::buffers) {
            let state = inspect(buffer.as_tch())?;
            expect_alike((leaf, &facts), (buffer.device(), &state))?;
            operands.push(state);
        }
        let (&Duty::Train(rule), true) = (duty, facts.trainable && facts.has_gradient) else {
            return Ok(None);
        };
        let settings = &self.settings.rules[rule];
        operands[1] = inspect_gradient(leaf.tch)?;
        expect_updatable(&facts, &operands[1], settings.method)?;
        let (step, source) = match history {
            Some(history) => {
                let (count, checked) =
                    (counter(history.step.0.as_tch())?, Checked::new(&operands, settings));
                (next_step(count.get())?, Source::Kept { history, count, checked })
            }
            None => (1, Source::Started(Box::new(History::new(leaf, settings)?))),
        };
        let addresses = facts.addresses()?;
        Ok(Some(Due { parameter: leaf.tch, slot, rule, step, addresses, source }))
    }

    fn update(&self, due: &[Due<'_>], lr: f64) -> Result<()> {
        let rule = |due: &Due<'_>| {
            let rule = self.settings.rules[due.rule];
            Rule { lr: lr * rule.lr, ..rule }
        };
        let at = |due: &Due<'_>| {
            let path = &self.slots.0[due.slot].path;
            move |error: Error| error.at(path)
        };
        let (mut batches, mut singles) = (FxHashMap::default(), Vec::new());
        for (due, overlaps) in due.iter().zip(overlapping(due)) {
            match due.source {
                _ if due.addresses.is_empty() => {}
                Source::Kept { checked: Some(checked), .. } if !overlaps => {
                    match batches.entry((due.rule, due.step, checked.kind, checked.device)) {
                        Entry::Occupied(batch) => batch.into_mut(),
                        Entry::Vacant(new) => new.insert(Batch::new(rule(due), due.step, checked)?),
                    }
                    .push(checked);
                }
                _ => singles.push((due, due.alone(rule(due)).map_err(at(due))?)),
            }
        }
        let singles =
            singles.iter().map(|(due, alone)| Ok((due, alone, alone.batch(rule(due), due.step)?)));
        let singles = singles.collect::<Result<Vec<_>>>()?;

        // All memory is allocated by now, so running out of it has changed nothing.
        batches.into_values().try_for_each(Batch::run)?;
        singles.into_iter().try_for_each(|(due, alone, batch)| alone.run(batch).map_err(at(due)))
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

fn next_step(taken: i64) -> Result<i64> {
    if (0..i64::MAX).contains(&taken) {
        return Ok(taken + 1);
    }
    let message =
        format!("its step count is {taken}, so the state was loaded from a damaged checkpoint");
    Err(Error::new(ErrorKind::Invalid, message))
}

fn expect_updatable(parameter: &Facts<'_>, gradient: &Facts<'_>, method: Method) -> Result<()> {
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
fn overlapping(due: &[Due<'_>]) -> Vec<bool> {
    let spans = due.iter().map(|due| due.addresses.start as i64..due.addresses.end as i64);
    let mut overlaps = vec![false; due.len()];
    crate::transfer::sweep(spans.zip(0..).collect(), |a, b| {
        (overlaps[a], overlaps[b]) = (true, true)
    });
    overlaps
}

/// One parameter whose operands the kernel may not be able to take as they are.
struct Alone {
    operands: Operands<tch::Tensor>,
    stand_ins: Operands<tch::Tensor>,
    /// The stand-ins are the operands' own elements, as vectors.
    in_place: bool,
}

impl Alone {
    fn new(mut operands: Operands<tch::Tensor>, rule: Rule) -> Result<Self> {
        operands[1] = operands[1].f_to_dense(None, false)?;
        let facts = inspect_all(&operands)?;
        let (own, device) = (facts[0].kind()?, facts[0].device()?);
        let kind = rule.working_kind(own, device);
        // Tensors that are all laid out alike, as in channels-last, can be updated as vectors.
        let in_place =
            kind == own && facts.iter().all(|f| f.dense && f.strides() == facts[0].strides());
        let stand_in = |facts: &Facts<'_>| match in_place {
            true => facts.flat(),
            false => Ok(tch::Tensor::f_empty(facts.sizes(), (kind, device.into()))?),
        };
        let stand_ins = facts.iter().map(stand_in).collect::<Result<_>>()?;
        drop(facts);
        Ok(Self { operands, stand_ins, in_place })
    }

    fn batch(&self, rule: Rule, step: i64) -> Result<Batch<'_>> {
        let checked =
            Checked::new(&inspect_all(&self.stand_ins)?, &rule).expect("stand-ins suit the kernel");
        let mut batch = Batch::new(rule, step, checked)?;
        batch.push(checked);
        Ok(batch)
    }

    fn run(&self, batch: Batch<'_>) -> Result<()> {
        if self.in_place {
            return batch.run().and_then(|()| autograd::mark_written(&self.operands[0]));
        }
        let pairs = || self.operands.iter().zip(&self.stand_ins);
        pairs().try_for_each(|(tensor, stand_in)| stand_in.shallow_clone().f_copy_(tensor))?;
        batch.run()?;
        let mut written = pairs().enumerate().filter(|(index, _)| *index != 1);
        written.try_for_each(|(_, (tensor, values))| Ok(tensor.f_detach()?.f_copy_(values)?))
    }
}
