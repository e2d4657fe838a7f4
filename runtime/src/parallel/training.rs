//! A data-parallel training step: run the replicas, agree on the totals, and sum the gradients.

use super::agreement;
use super::backward::{Outcome, Totals};
use super::gradient::Accumulated;
use super::merge::{self, Merged, Writes};
use super::replicas::{On, Replicas};
use super::vote::{self, Vote};
use super::{Divisible, Loss};
use crate::device::Replica;
use crate::error::{Error, ErrorKind, Result};
use crate::moves::ToDevice;
use crate::sys::autograd::recording;
use crate::sys::inspect::inspect;
use crate::sys::note::Summed;
use crate::tree::{Moves, Tree, each_tensor};

/// What the replicas made of one batch: this process's, and after [`Replicas::sync_ranks`] the job's.
pub(super) struct BatchResult {
    earlier: Totals,
    totals: Totals,
    rows: f64,
    /// No lower rank has rows.
    leads: bool,
    /// Whether this or an earlier batch has reached each trainable parameter.
    used: Vec<bool>,
    /// Each replica's [`Outcome::unit`].
    units: Vec<Option<f64>>,
    writes: Writes,
    /// On the model's values, and on how far the step has come.
    votes: [Vote; 2],
}

impl Replicas {
    /// Runs `loss` and its backward pass on this process's replicas.
    pub fn pass<M: ToDevice<On<Replica<'static>>: Send>, X: Divisible<Shard: Send>>(
        &mut self,

        model: &M,
        batch: &X,
        earlier: Option<Accumulated>,
        loss: impl Fn(Replica<'static>, &On<'static, M>, On<'static, X::Shard>) -> Result<Loss> + Sync,
    ) -> Result<BatchResult> {
        let Accumulated { totals: earlier, mut used } = self.begin(earlier)?;
        refuse_gradients(batch)?;
        let ranks = self.world.size();
        let results = self.run(model, batch, 0, |layout, worker, model, shard, part| {
            let device = worker.device;
            let outcome =
                worker.backward(layout, earlier, part, ranks, || loss(device, model, shard))?;
            Ok((part, outcome, merge::values(model, &worker.leaves, layout)?))
        })?;

        let votes = match self.world.size() {
            1 => Default::default(),
            _ => [
                agreement::vote(&self.layout, &self.revisions)?,
                vote::of((&used, [earlier.items, earlier.means, earlier.sums].map(f64::to_bits))),
            ],
        };
        let (mut totals, mut units, mut values) =
            (Totals::default(), vec![None; self.workers.len()], Vec::new());
        units[0] = Some(earlier.divisor());
        for (part, Outcome { totals: own, used: reached, unit }, written) in results {
            totals = totals.plus(own);
            used.iter_mut().zip(reached).for_each(|(anywhere, here)| *anywhere |= here);
            units[part.replica] = unit.or(units[part.replica]);
            values.push((written, part.rows));
        }
        let rows = values.iter().map(|(_, rows)| *rows as f64).sum();
        let writes = Writes::new(&self.layout, values)?;
        Ok(BatchResult { earlier, totals, rows, leads: true, used, units, writes, votes })
    }

    /// Sums this rank's totals with the others', and checks that their models agree. It takes one
    /// exchange, unless a buffer was written, a parameter was unused or the ranks differ.
    pub fn sync_ranks(&mut self, call: &str, pass: Result<BatchResult>) -> Result<BatchResult> {
        let world = &self.world;
        if world.size() == 1 {
            return pass;
        }
        let flag = |set: bool| f64::from(u8::from(set));
        let mut summary = [0.0; 20];
        match &pass {
            Err(_) => summary[0] = 1.0,
            Ok(BatchResult {
                totals: Totals { loss, items, means, sums, scaled },
                rows,
                used,
                writes,
                votes,
                ..
            }) => {
                let irregular = flag(used.contains(&false) || writes.changed.contains(&true));
                let counts = [0.0, irregular, *rows, *loss, *items, *means, *sums, *scaled];
                let layout = vote::of(&self.layout.description);
                summary.copy_from_slice(&[&counts[..], &layout, &votes[0], &votes[1]].concat());
            }
        }
        world.begin(call, &mut summary)?;
        let [failures, irregular, rows, loss, items, means, sums, scaled, ref votes @ ..] = summary;
        let mut pass = if failures > 0.0 { world.fail_together(pass)? } else { pass? };
        let [layout, values, progress] =
            [0, 4, 8].map(|at| vote::is_unanimous(&votes[at..at + 4], world.size()));
        if !layout {
            agreement::compare_layouts(&self.layout, world)?;
        }
        if !progress {
            let message = "the ranks have accumulated different batches: call `clear_gradients` on all or on none";
            return Err(Error::new(ErrorKind::Replica, message));
        }
        if !values {
            agreement::reconcile(&self.layout, &self.revisions, world)?;
            self.revisions.update(&self.layout)?;
        }
        self.revisions.set_agreed();

        if irregular > 0.0 {
            let mut has_rows = vec![false; world.size()];
            has_rows[world.rank()] = pass.rows > 0.0;
            let mut flags: Vec<_> =
                pass.used.iter_mut().chain(&mut pass.writes.changed).chain(&mut has_rows).collect();
            let mut ranks: Vec<_> = flags.iter().map(|set| flag(**set)).collect();
            world.add_up(&mut ranks)?;
            flags.iter_mut().zip(ranks).for_each(|(set, ranks)| **set = ranks > 0.0);
            pass.leads = !has_rows[..world.rank()].contains(&true);
        }
        Ok(BatchResult { totals: Totals { loss, items, means, sums, scaled }, rows, ..pass })
    }

    /// Sums the gradients and merges the buffers. Ranks exchange their gradients only after the
    /// `last` batch of a step.
    pub fn finish(&mut self, pass: BatchResult, last: bool) -> Result<(Accumulated, Merged)> {
        let totals = pass.earlier.plus(pass.totals);
        if totals.means > 0.0 && totals.sums > 0.0 {
            let message = "some losses of this step are sums and some are means: return the same kind from every replica";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        if totals.items + totals.sums > 0.0 && !pass.used.contains(&true) {
            let message = "the loss depends on no trainable parameter: is the model frozen, or the loss detached?";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        recording(false, || {
            let merged = pass.writes.merge(&self.layout, &self.world, pass.rows, pass.leads)?;
            let factors: Vec<_> =
                pass.units.iter().map(|unit| Some((*unit)? / totals.divisor())).collect();
            let summed = self.sum_replicas(&factors);
            if last { self.sum_ranks(summed) } else { self.world.fail_together(summed) }?;
            let summed = match (last, self.world.size()) {
                (true, _) => Summed::Whole,
                (false, 1) => Summed::SoFar,
                (false, _) => Summed::Withheld,
            };
            merged.apply(&self.layout)?;
            // Count the merge's writes now, or `await_step` would take them for the optimizer's.
            self.revisions.update(&self.layout)?;
            self.give_gradient(&pass.used, summed)?;
            Ok((Accumulated { totals, used: pass.used }, merged))
        })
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
