//! The model's gradient: its parameters' parts of the buckets' totals.
//!
//! Whether a step is still accumulating is noted on the parameters themselves. So `clear_gradients`,
//! `freeze` and an optimizer's step end it, through whichever handle they are called.

use super::backward::Totals;
use super::replicas::Replicas;
use super::sums::Sum;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::autograd::set_gradient;
use crate::sys::inspect::inspect;
use crate::sys::note::{Note, Summed};

/// The batches of a step so far.
#[derive(Default)]
pub(super) struct Accumulated {
    pub totals: Totals,
    /// Whether any has reached each trainable parameter.
    pub used: Vec<bool>,
    /// Each bucket's total, if this process has one.
    pub sums: Vec<Option<Sum>>,
}

impl Replicas {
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

    /// What is left of `earlier` for the next batch to add to.
    pub fn begin(&self, earlier: Option<Accumulated>) -> Result<Accumulated> {
        let kept = self.take_gradient()?;
        for (_, entry) in self.layout.trainable() {
            if inspect(&entry.tensor)?.has_gradient {
                let message = "it has a gradient from outside the replicas, which this call would replace: put \
                               that term in the closure's loss, or call `clear_gradients` first";
                return Err(Error::new(ErrorKind::Invalid, message).at(&entry.path));
            }
        }
        let Some(earlier) = earlier.filter(|_| kept.contains(&true)) else {
            return Ok(Accumulated { used: vec![false; kept.len()], ..Accumulated::default() });
        };
        for ((_, bucket), sum) in self.buckets.all.iter().zip(&earlier.sums) {
            let is_cleared = |number: usize| earlier.used[number] && !kept[number];
            let any = bucket.members.iter().any(|member| is_cleared(member.number));
            let Some(sum) = sum.as_ref().filter(|_| any) else { continue };
            for (member, mut part) in bucket.members.iter().zip(bucket.parts(&sum.vector)?) {
                is_cleared(member.number).then(|| part.f_zero_()).transpose()?;
            }
        }
        Ok(Accumulated { used: kept, ..earlier })
    }

    /// Gives the model's parameters their gradients, as far as they are `summed`.
    pub fn give_gradient(&mut self, step: &mut Accumulated, summed: Summed) -> Result<()> {
        let trainable = Vec::from_iter(self.layout.trainable());
        for ((_, bucket), sum) in self.buckets.all.iter().zip(&mut step.sums) {
            let Some(whole) = sum.take_if(|_| summed != Summed::Withheld) else { continue };
            let whole = sum.insert(whole.in_unit(step.totals.divisor())?.in_kind(bucket.kind)?);
            for (member, part) in bucket.members.iter().zip(bucket.parts(&whole.vector)?) {
                let (position, entry) = trainable[member.number];
                if step.used[member.number] {
                    // One that was put in the model later may be on any device.
                    set_gradient(&entry.tensor, Some(&part.f_to(entry.tensor.device())?))?;
                    (summed == Summed::Whole).then(|| self.revisions.await_step(position));
                }
            }
        }
        let mut used = trainable.iter().zip(&step.used).filter(|(_, used)| **used);
        used.try_for_each(|((_, entry), _)| {
            Note::of(&entry.tensor).map(|note| note.set_summed(summed))
        })
    }
}
