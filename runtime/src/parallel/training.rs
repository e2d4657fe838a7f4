//! A data-parallel training step: run the replicas, agree on the totals, and sum the gradients.

use super::buffers::{self, Changes};
use super::collective::{Collective, Local};
use super::layout::Class;
use super::runner::{On, Part, from_closure};
use super::worker::Worker;
use super::{DataParallel, Divisible, Failure, Loss};
use crate::device::Replica;
use crate::error::{Error, ErrorKind, Result};
use crate::moves::ToDevice;
use crate::optim::Optimizer;
use crate::parameters::Parameters;
use crate::sys::autograd::recording;
use crate::sys::inspect::inspect;
use crate::sys::number;
use crate::tree::{Moves, Walk, each_tensor};

/// Totals over replicas, ranks and accumulated batches.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    /// The sum of the items' losses.
    loss: f64,
    /// The items that means were taken over.
    items: f64,
    /// How many losses were means, and how many were sums.
    means: f64,
    sums: f64,
}

impl Progress {
    fn plus(self, other: Self) -> Self {
        Self {
            loss: self.loss + other.loss,
            items: self.items + other.items,
            means: self.means + other.means,
            sums: self.sums + other.sums,
        }
    }

    /// What the sum over items is divided by.
    fn divisor(self) -> f64 {
        self.items.max(1.0)
    }
}

/// What this process's replicas made of one batch.
struct Pass {
    progress: Progress,
    rows: f64,
    /// The model's buffers as they were, and the replicas' changes to them.
    buffers: Vec<tch::Tensor>,
    changes: Changes,
    /// Whether any replica has a gradient for each trainable parameter.
    used: Vec<bool>,
}

impl<M: ToDevice<On<Replica<'static>>: Send>> DataParallel<M> {
    /// One training step: [`backward`](Self::backward), then the optimizer's step.
    ///
    /// If a replica fails or panics, on any rank, the error names its device, and the model is as
    /// it was.
    pub fn step<X, F>(&mut self, optimizer: &mut impl Optimizer, batch: &X, loss: F) -> Result<f64>
    where
        M: Parameters,
        X: Divisible<Shard: Send>,
        F: for<'id> Fn(Replica<'id>, &On<'id, M>, On<'id, X::Shard>) -> Result<Loss, Failure>
            + Sync,
    {
        let loss = self.backward(batch, loss)?;
        optimizer.step(self.model_mut())?;
        Ok(loss)
    }

    /// Runs `loss` and its backward pass on each replica's shard of `batch`, and gives the model
    /// the gradient that one device would have for all the rows: those of every rank, and of the
    /// batches [accumulated](Self::accumulate) before. Returns their loss, or 0 if there are none.
    pub fn backward<X, F>(&mut self, batch: &X, loss: F) -> Result<f64>
    where
        X: Divisible<Shard: Send>,
        F: for<'id> Fn(Replica<'id>, &On<'id, M>, On<'id, X::Shard>) -> Result<Loss, Failure>
            + Sync,
    {
        self.train(batch, loss, true)
    }

    /// Adds `batch` to the next step, without summing gradients between replicas. Returns the loss
    /// so far. A failure drops what has accumulated.
    pub fn accumulate<X, F>(&mut self, batch: &X, loss: F) -> Result<f64>
    where
        X: Divisible<Shard: Send>,
        F: for<'id> Fn(Replica<'id>, &On<'id, M>, On<'id, X::Shard>) -> Result<Loss, Failure>
            + Sync,
    {
        self.train(batch, loss, false)
    }

    fn train<X: Divisible<Shard: Send>>(
        &mut self,
        batch: &X,
        loss: impl Fn(Replica<'static>, &On<'static, M>, On<'static, X::Shard>) -> Result<Loss, Failure>
        + Sync,
        last: bool,
    ) -> Result<f64> {
        let pass = self.pass(batch, loss);
        let earlier = self.progress.take().unwrap_or_default();
        let finished =
            self.agree(pass).and_then(|pass| recording(false, || self.finish(pass, earlier, last)));
        if finished.is_err() {
            // The first replica's gradients are the model's, and half of one must not be stepped on.
            self.workers[0].buckets()?.install(std::iter::repeat(false))?;
        }
        let progress = finished?;
        self.progress = (!last).then_some(progress);
        Ok(progress.loss / progress.divisor())
    }

    fn pass<X: Divisible<Shard: Send>>(
        &mut self,
        batch: &X,
        loss: impl Fn(Replica<'static>, &On<'static, M>, On<'static, X::Shard>) -> Result<Loss, Failure>
        + Sync,
    ) -> Result<Pass> {
        refuse_gradients(batch)?;
        self.follow_model()?;
        if self.progress.is_none() {
            self.workers.iter_mut().for_each(Worker::forget_gradients);
        }
        let ranks = self.world.size() as f64;
        let results = self.run(batch, 0, |worker, model, shard, part| {
            worker.buckets()?.open()?;
            let progress = recording(true, || {
                backward(
                    loss(worker.device, model, shard).map_err(from_closure)?,
                    worker,
                    part,
                    ranks,
                )
            })?;
            Ok((progress, buffers::of_replica(model)?))
        })?;

        let buffers = buffers::of_model(&self.layout)?;
        let changes = Changes(buffers.iter().map(|_| None).collect());
        let used = vec![false; self.layout.positions(Class::Trainable).count()];
        let mut pass = Pass { progress: Progress::default(), rows: 0.0, buffers, changes, used };
        for ((progress, leaves), rows) in results {
            pass.progress = pass.progress.plus(progress);
            pass.rows += rows as f64;
            pass.changes.add(&self.layout, &pass.buffers, leaves, rows)?;
        }
        for worker in &mut self.workers {
            for (anywhere, here) in pass.used.iter_mut().zip(worker.buckets()?.used()) {
                *anywhere |= here?;
            }
        }
        Ok(pass)
    }

    /// Makes this process's pass the whole job's, in one small exchange if all is as usual.
    fn agree(&self, pass: Result<Pass>) -> Result<Pass> {
        let flag = |set: bool| f64::from(u8::from(set));
        let fingerprint = f64::from(self.layout.fingerprint);
        let [failures, fingerprints, irregular, rows, loss, items, means, sums] =
            self.world.sum(match &pass {
                Err(_) => [1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0],
                Ok(Pass { progress, rows, changes, used, .. }) => {
                    let irregular = used.contains(&false) || changes.0.iter().any(Option::is_some);
                    [
                        0.0,
                        fingerprint,
                        flag(irregular),
                        *rows,
                        progress.loss,
                        progress.items,
                        progress.means,
                        progress.sums,
                    ]
                }
            })?;
        let mut pass = if failures > 0.0 { self.world.agree(pass)? } else { pass? };
        if fingerprints != fingerprint * self.world.size() as f64 {
            self.layout.compare(&self.world)?;
        }
        if irregular > 0.0 {
            let changed = pass.changes.0.iter().map(Option::is_some);
            let mut flags: Vec<_> = pass.used.iter().copied().chain(changed).map(flag).collect();
            self.world.sum_in_place(&mut flags)?;
            let mut flags = flags.into_iter().map(|ranks| ranks > 0.0);
            pass.used.iter_mut().zip(&mut flags).for_each(|(used, anywhere)| *used = anywhere);
            for ((change, buffer), anywhere) in
                pass.changes.0.iter_mut().zip(&pass.buffers).zip(flags)
            {
                if anywhere && change.is_none() {
                    *change = Some(tch::Tensor::f_zeros(
                        [vec![2], buffer.size()].concat(),
                        tch::kind::DOUBLE_CPU,
                    )?);
                }
            }
        }
        Ok(Pass { progress: Progress { loss, items, means, sums }, rows, ..pass })
    }

    /// Merges the buffers and, after the `last` batch of a step, sums the gradients.
    fn finish(&mut self, pass: Pass, earlier: Progress, last: bool) -> Result<Progress> {
        let progress = earlier.plus(pass.progress);
        if progress.means > 0.0 && progress.sums > 0.0 {
            let message = "some losses of this step are sums and some are means: return the same kind from every replica";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        if last && progress.items + progress.sums > 0.0 && !pass.used.contains(&true) {
            let message = "the loss depends on no trainable parameter: is the model frozen, or the loss detached?";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        if last {
            self.sum_gradients(progress.divisor(), pass.used)?;
        }
        pass.changes.sum_over(&self.world)?;
        pass.changes.apply(&self.layout, &pass.buffers, pass.rows)?;
        Ok(progress)
    }

    /// Gives the model's `used` parameters the sum of all replicas' gradients, over `divisor`.
    fn sum_gradients(&mut self, divisor: f64, used: Vec<bool>) -> Result<()> {
        let summed = self.sum_locally(divisor);

        let first = self.workers[0].buckets()?;
        match first.flag()?.filter(|_| self.world.size() > 1) {
            None => summed?,
            // A rank that has just run out of memory still takes part, or the others would wait for it.
            Some(failures) => {
                drop(number::fill(&failures, i64::from(summed.is_err()).into())?);
                let buckets: Vec<_> = first.flat.iter().map(|bucket| vec![bucket]).collect();
                self.world.exchange(|collective| collective.sum(&buckets))?;
                if failures.f_is_nonzero()? {
                    self.world.agree(summed)?;
                }
            }
        }
        first.install(used.into_iter())
    }

    /// Leaves this process's share of the gradient in the first replica's buckets.
    fn sum_locally(&mut self, divisor: f64) -> Result<()> {
        self.workers[0].buckets()?.open()?;
        let factor =
            |worker: &Worker| Some(worker.unit / divisor).filter(|&f| f != 0.0 && f != 1.0);
        if self.workers.iter().any(|worker| factor(worker).is_some()) {
            self.crew.run(self.workers.iter_mut().collect(), |worker| {
                factor(worker).map_or(Ok(()), |factor| worker.buckets()?.scale(factor))
            })?;
        }
        let mut all = self.workers.iter_mut().map(Worker::buckets).collect::<Result<Vec<_>>>()?;
        all.retain(|buckets| buckets.current);
        let across = |bucket: usize| all.iter().map(|buckets| &buckets.flat[bucket]).collect();
        Local.sum(&(0..all[0].flat.len()).map(across).collect::<Vec<_>>())
    }
}

/// Each replica runs its own backward pass, at its own scale, so none may reach beyond its shard.
fn refuse_gradients(batch: &impl Walk<Moves>) -> Result<()> {
    each_tensor(batch, |_, leaf| {
        let facts = inspect(leaf.tch)?;
        if facts.computed || facts.trainable {
            let message = "a tensor of the batch requires a gradient, which replicas do not pass back: \
                           `detach()` it, or make what computed it part of the model";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        Ok(())
    })
}

/// Adds the gradient of one shard's loss to its replica's.
fn backward(
    Loss { tensor, items }: Loss,
    worker: &mut Worker,
    part: Part,
    ranks: f64,
) -> Result<Progress> {
    let weight = items.unwrap_or(1) as f64;
    let counts = match items {
        Some(_) => Progress { items: weight, means: 1.0, ..Progress::default() },
        None => Progress { sums: 1.0, ..Progress::default() },
    };
    // A mean over nothing is NaN, and counts for nothing.
    if items == Some(0) {
        return Ok(counts);
    }
    // A sum over items could overflow half-precision gradients, so it is divided by a guess at the
    // step's items. When the guess is right, as it usually is, nothing needs scaling afterwards.
    if worker.unit == 0.0 {
        worker.unit = items.map_or(1.0, |_| weight * part.of as f64 / part.rows as f64 * ranks);
    }
    if tensor.requires_grad() {
        number::mul(&tensor, (weight / worker.unit).into())?.f_backward()?;
    }
    Ok(Progress { loss: tensor.f_double_value(&[])? * weight, ..counts })
}
