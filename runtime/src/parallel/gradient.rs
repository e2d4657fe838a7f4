//! The model's gradient: the first replica's buckets, once the others' have been added to them.
//!
//! Whether a step is still accumulating is noted on the parameters themselves. So `clear_gradients`,
//! `freeze` and an optimizer's step end it, through whichever handle they are called.

use super::backward::Totals;
use super::buckets::Buckets;
use super::collective::Reduction;
use super::replicas::Replicas;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::autograd::set_gradient;
use crate::sys::inspect::inspect;
use crate::sys::note::{Note, Summed};
use crate::sys::number;

/// The batches of a step so far.
#[derive(Clone, Default)]
pub(super) struct Accumulated {
    pub totals: Totals,
    /// Whether any has reached each trainable parameter.
    pub used: Vec<bool>,
}

impl Replicas {
    fn buckets(&mut self) -> &mut Buckets {
        self.workers[0].buckets.as_mut().expect("the step has begun")
    }

    /// Takes our gradient off the model. Returns, for each trainable parameter, whether it was
    /// still accumulating.
    pub fn take_gradient(&self) -> Result<Vec<bool>> {
        let take = |tensor: &tch::Tensor| {
            let meta = inspect(tensor)?;
            let Some(note) = meta.note().filter(|note| note.summed() != Summed::No) else {
                return Ok(false);
            };
            let summed = note.summed();
            note.set_summed(Summed::No);
            if summed != Summed::Withheld {
                set_gradient(tensor, None)?;
            }
            Ok(summed == Summed::Withheld || summed == Summed::SoFar && meta.has_gradient)
        };
        self.layout.trainable().map(|(_, entry)| take(&entry.tensor)).collect()
    }

    /// Readies the first replica's buckets for a batch. They keep what is left of `earlier`, which is
    /// returned.
    pub fn begin(&mut self, earlier: Option<Accumulated>) -> Result<Accumulated> {
        let kept = self.take_gradient()?;
        for (_, entry) in self.layout.trainable() {
            if inspect(&entry.tensor)?.has_gradient {
                let message = "it has a gradient from outside the replicas, which this call would replace: put \
                               that term in the closure's loss, or call `clear_gradients` first";
                return Err(Error::new(ErrorKind::Invalid, message).at(&entry.path));
            }
        }
        if let Some(earlier) = earlier.filter(|_| kept.contains(&true)) {
            for ((gradient, was), is) in
                self.buckets().gradients.iter_mut().zip(earlier.used).zip(&kept)
            {
                if was && !is {
                    drop(gradient.f_zero_()?);
                }
            }
            return Ok(Accumulated { used: kept, ..earlier });
        }
        // A gradient that the program has kept from the last step stays as it is.
        let first = &mut self.workers[0].buckets;
        if first.as_ref().map_or(Ok(true), Buckets::is_borrowed)? {
            *first = Some(Buckets::new(&self.layout, self.threads.devices[0], self.world.size())?);
        }
        self.buckets().zero()?;
        Ok(Accumulated { totals: Totals::default(), used: vec![false; kept.len()] })
    }

    /// Adds the replicas' buckets to the first's, each times its factor. Those without are left out.
    pub fn sum_replicas(&mut self, factors: &[Option<f64>]) -> Result<()> {
        if factors.iter().flatten().any(|&factor| factor != 1.0) {
            self.threads.run(self.workers.iter_mut().collect(), |replica, worker| {
                let scaled = worker.buckets.as_mut().zip(factors[replica]);
                scaled.map_or(Ok(()), |(buckets, factor)| buckets.scale(factor))
            })?;
        }
        let all = self.workers.iter_mut().zip(factors).filter(|(_, factor)| factor.is_some());
        let mut all = all.filter_map(|(worker, _)| worker.buckets.as_mut());
        let total = all.next().expect("the first replica has a factor");
        all.try_for_each(|other| total.add(other))
    }

    /// Adds the other ranks' buckets. A rank whose own sum has just `failed`, as for lack of memory,
    /// still takes part, or the others would wait for it.
    pub fn sum_ranks(&mut self, failed: Result<()>) -> Result<()> {
        let buckets = self.workers[0].buckets.as_ref().expect("the step has begun");
        let Some(failures) = buckets.flag()?.filter(|_| self.world.size() > 1) else {
            return failed;
        };
        drop(number::fill(&failures, i64::from(failed.is_err()).into())?);
        self.world
            .reduce(&Vec::from_iter(buckets.flat.iter().map(|bucket| (bucket, Reduction::Sum))))?;
        if failures.f_is_nonzero()? { self.world.fail_together(failed) } else { Ok(()) }
    }

    /// Gives the model's `used` parameters their part of the buckets.
    pub fn give_gradient(&mut self, used: &[bool], summed: Summed) -> Result<()> {
        let gradients = self.workers[0].buckets.iter().flat_map(|buckets| &buckets.gradients);
        for (((position, entry), gradient), &used) in
            self.layout.trainable().zip(gradients).zip(used)
        {
            if used {
                Note::of(&entry.tensor)?.set_summed(summed);
                set_gradient(&entry.tensor, Some(gradient).filter(|_| summed != Summed::Withheld))?;
            }
            if used && summed == Summed::Whole {
                self.revisions.await_step(position);
            }
        }
        Ok(())
    }
}
