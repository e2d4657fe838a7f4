//! A data-parallel training step: run the replicas, sum their gradients, and agree on the totals.

use std::mem::DropGuard;
use std::sync::Arc;

use super::backward::{Outcome, Totals, unit_between_ranks};
use super::call::Call;
use super::checksum::checksum;
use super::gathering::Purpose;
use super::gradient::Accumulated;
use super::merge::{self, Merged, Writes};
use super::replicas::{On, Replicas};
use super::summary::{Agreement, Summary, Votes};
use super::summation::{Setting, Summation};
use super::{Divisible, Loss, agreement};
use crate::device::Replica;
use crate::error::{Error, ErrorKind, Result};
use crate::moves::ToDevice;
use crate::sys::autograd::recording;
use crate::sys::inspect::inspect;
use crate::sys::note::Summed;
use crate::tree::{Moves, Tree, each_tensor};

/// What this process's replicas made of a batch.
struct Pass {
    summary: Summary,
    outcomes: Vec<Outcome>,
    writes: Writes,
    /// Only with several ranks.
    votes: Option<Votes>,
}

impl Replicas {
    /// Adds `batch` to what is left of the `earlier` ones, as the `last` of its step or not.
    pub fn train<M: ToDevice<On<Replica<'static>>: Send>, X: Divisible<Shard: Send>>(
        &mut self,
        model: &M,
        batch: &X,
        earlier: Result<Option<Accumulated>>,
        last: bool,
        loss: impl Fn(Replica<'static>, &On<'static, M>, On<'static, X::Shard>) -> Result<Loss> + Sync,
    ) -> Result<(Accumulated, Merged)> {
        let earlier = earlier.and_then(|earlier| self.begin(earlier));
        let name = if last { "`step` or `backward`" } else { "`accumulate`" };
        let call = self.open(name, last, earlier.as_ref().map(drop).map_err(Error::clone))?;
        let Accumulated { totals: earlier, used, sums } = earlier?;
        let setting = Setting {
            devices: self.threads.devices.clone(),
            cards: self.cards.clone(),
            call: call.clone(),
            last,
            unit: self.unit,
            paced: self.layout.settings.owners > 1 && self.threads.are_concurrent(),
        };
        let summation = Arc::new(Summation::new(Arc::clone(&self.buckets), setting, sums)?);

        let pass = self.gathering(call.as_ref(), Purpose::Training(&summation), |replicas| {
            refuse_gradients(batch)?;
            let results = replicas.run(model, batch, 0, |layout, worker, model, shard, part| {
                let device = worker.device;
                // Frees the replicas that wait for this one, if it fails or panics.
                let failure = DropGuard::new(&summation, |summation| summation.stop_pacing());
                let outcome = worker
                    .backward(layout, earlier, part, &summation, || loss(device, model, shard))?;
                DropGuard::dismiss(failure);
                Ok((outcome, (merge::values(model, &worker.leaves, layout)?, part.rows)))
            })?;
            replicas.collect(results, earlier, used)
        })?;
        if call.is_none()
            && let Err(error) = pass
        {
            return Err(error);
        }

        recording(false, || {
            let (format, unit) = (self.buckets.format, self.unit);
            let (sums, numbers) = summation.finish(|vector| {
                let report = pass.as_ref().ok();
                let report = report
                    .and_then(|own| Some((&own.summary, own.votes.as_ref()?, &own.outcomes[..])));
                format.write(vector, report, unit)
            })?;
            let read = |call: Arc<Call>| {
                let read = format.read(&numbers, unit);
                let is_usual =
                    read.as_ref().is_some_and(|(_, agreed)| agreed.progress && agreed.values);
                call.close(!is_usual).map(|()| read)
            };
            let mut pass = match call.map(read).transpose()? {
                None => self.read_losses(pass?)?,
                Some(None) => self.world.fail_together(pass)?,
                Some(Some((summary, agreement))) => {
                    self.check(agreement)?;
                    Pass { summary, ..pass? }
                }
            };
            let Summary { totals, rows, leads, used, changed } = pass.summary;
            let mut step = Accumulated { totals: earlier.plus(totals), used, sums };
            step.check()?;
            if last {
                self.unit = unit_between_ranks(step.totals.divisor());
            }
            pass.writes.changed = changed;
            let merged = pass.writes.merge(&self.layout, &self.world, rows, leads)?;
            let summed = match (last, self.world.size()) {
                (true, _) => Summed::Whole,
                (false, 1) => Summed::SoFar,
                (false, _) => Summed::Withheld,
            };
            merged.apply(&self.layout)?;
            // Count the merge's writes now, or `await_step` would take them for the optimizer's.
            self.revisions.update(&self.layout)?;
            self.give_gradient(&mut step, summed).map(|()| (step, merged))
        })
    }

    /// Joins the replicas' `results`: each one's outcome, the values of its buffers, and its rows.
    fn collect(
        &self,
        results: Vec<(Outcome, (Vec<tch::Tensor>, usize))>,
        earlier: Totals,
        mut used: Vec<bool>,
    ) -> Result<Pass> {
        let vote = |holder| agreement::vote(&self.layout, &self.revisions, holder);
        let votes = || -> Result<_> {
            let counts = [earlier.items, earlier.means, earlier.sums, self.unit].map(f64::to_bits);
            let held = self.buckets.format.holder().map(|holder| vote(Some(holder))).transpose()?;
            let progress = checksum([].into_iter(), (&used, counts))?;
            Ok(Votes { progress, common: vote(None)?, held })
        };
        let votes = (self.world.size() > 1).then(votes).transpose()?;
        let (outcomes, values): (Vec<_>, Vec<_>) = results.into_iter().unzip();
        let mut totals = Totals::default();
        for outcome in &outcomes {
            totals = totals.plus(outcome.totals);
            used.iter_mut().zip(&outcome.used).for_each(|(anywhere, here)| *anywhere |= here);
        }
        let rows = values.iter().map(|(_, rows)| *rows as f64).sum();
        let writes = Writes::new(&self.layout, values)?;
        let summary = Summary { totals, rows, leads: true, used, changed: writes.changed.clone() };
        Ok(Pass { summary, outcomes, writes, votes })
    }

    /// For a process that is alone. This is the step's wait for each replica's device.
    fn read_losses(&self, mut pass: Pass) -> Result<Pass> {
        for (replica, outcome) in pass.outcomes.iter().enumerate() {
            let Some((loss, weight)) = &outcome.loss else { continue };
            let loss = loss
                .f_double_value(&[])
                .map_err(|error| self.threads.blame(replica, "failed", error.into()))?;
            pass.summary.totals.loss += loss * weight;
        }
        Ok(pass)
    }

    /// Fails unless the ranks' models agree, or can be made to.
    fn check(&mut self, Agreement { progress, values }: Agreement) -> Result<()> {
        if !progress {
            let message = "the ranks have accumulated different batches, or step different models: call \
                           `clear_gradients` on all or on none";
            return Err(Error::new(ErrorKind::Replica, message));
        }
        if !values {
            agreement::reconcile(&self.layout, &self.revisions, &self.world)?;
            self.revisions.update(&self.layout)?;
        }
        self.revisions.set_agreed();
        Ok(())
    }
}

impl Accumulated {
    fn check(&self) -> Result<()> {
        let message = if self.totals.means > 0.0 && self.totals.sums > 0.0 {
            "some losses of this step are sums and some are means: return the same kind from every replica"
        } else if self.totals.items + self.totals.sums > 0.0 && !self.used.contains(&true) {
            "the loss depends on no trainable parameter: is the model frozen, or the loss detached?"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Invalid, message))
    }
}

/// Each replica runs its own backward pass, at its own scale, so none may reach beyond its shard.
fn refuse_gradients(batch: &impl Tree<Moves>) -> Result<()> {
    each_tensor(batch, |_, leaf| {
        let meta = inspect(leaf.tch)?;
        if meta.computed || meta.trainable {
            let message = "a tensor of the batch requires a gradient, which replicas do not pass back: \
                           `detach()` it, or make what computed it part of the model";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        Ok(())
    })
}
