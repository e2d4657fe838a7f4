//! One replica's forward and backward pass.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::Loss;
use super::delivery::Delivery;
use super::layout::Layout;
use super::replicas::ShardSize;
use super::summation::Summation;
use super::worker::ReplicaTensors;
use crate::error::{Error, ErrorKind, Result};
use crate::optim::expect_room;
use crate::sys::autograd::{clear_gradient, recording};
use crate::sys::inspect::inspect;
use crate::sys::note::Note;
use crate::sys::{node, number};

/// Totals over replicas, ranks and accumulated batches.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    /// The sum of the items' losses.
    pub loss: f64,
    /// The items that means were taken over.
    pub items: f64,
    /// How many losses were means, and how many were sums.
    pub means: f64,
    pub sums: f64,
    /// How many were scaled.
    pub scaled: f64,
}

impl Totals {
    pub fn plus(self, other: Self) -> Self {
        Self {
            loss: self.loss + other.loss,
            items: self.items + other.items,
            means: self.means + other.means,
            sums: self.sums + other.sums,
            scaled: self.scaled + other.scaled,
        }
    }

    pub fn mean_loss(self) -> f64 {
        self.loss / self.divisor()
    }

    /// What the sum over items is divided by.
    pub fn divisor(self) -> f64 {
        self.items.max(1.0)
    }
}

/// The unit for a sum over this many `items` that ranks exchange. A power of two scales without rounding, so
/// a step's result does not depend on which the ranks have guessed.
pub(super) fn unit_between_ranks(items: f64) -> f64 {
    items.log2().ceil().exp2()
}

/// What a replica made of its shard.
pub(super) struct Outcome {
    /// But for the loss, which is still on its device.
    pub totals: Totals,
    /// That, and what it counts for.
    pub loss: Option<(tch::Tensor, f64)>,
    /// Whether it reached each trainable parameter.
    pub used: Vec<bool>,
}

impl ReplicaTensors {
    /// Runs `forward`, and gives `summation` the gradient of its loss. The step has had `earlier` batches.
    pub fn backward(
        &mut self,
        layout: &Layout,
        earlier: Totals,
        part: ShardSize,
        summation: &Arc<Summation>,
        forward: impl FnOnce() -> Result<Loss>,
    ) -> Result<Outcome> {
        let leaves = Vec::from_iter(layout.trainable().map(|(position, _)| &self.leaves[position]));
        leaves.iter().try_for_each(|leaf| clear_gradient(leaf))?;
        let Loss { tensor, items, scale } = recording(true, forward)?;
        for ((_, entry), leaf) in layout.trainable().zip(&leaves) {
            scale
                .map_or(Ok(()), |_| expect_room(&entry.tensor))
                .map_err(|error| error.at(&entry.path))?;
            if inspect(leaf)?.has_gradient {
                let message = "the closure has given it a gradient, which would count once for each replica: \
                               return the loss, and do not call `backward`";
                return Err(Error::new(ErrorKind::Invalid, message).at(&entry.path));
            }
        }
        let weight = items.unwrap_or(1) as f64;
        let totals = match items {
            Some(_) => Totals { items: weight, means: 1.0, ..Totals::default() },
            None => Totals { sums: 1.0, ..Totals::default() },
        };
        let totals = Totals { scaled: scale.map_or(0.0, |_| 1.0), ..totals };

        // The sum over items is divided by a guess at the step's items so far. When that is right, as it
        // usually is, nothing is scaled afterwards.
        let guess = weight * part.of as f64 / part.rows as f64;
        let guess = match &summation.setting.call {
            Some(call) => unit_between_ranks(earlier.items + guess * call.world().size() as f64),
            None => earlier.items + guess,
        };
        let unit = items.map_or(1.0, |_| guess) / scale.unwrap_or(1.0);
        let delivery = Delivery::new(summation, self.gathering.clone(), part, unit);
        // A mean over nothing is NaN, and counts for nothing.
        let counts = items != Some(0);
        if counts && tensor.requires_grad() {
            // A bucket would wait to the end for a parameter that is not used, and hold up all after it.
            if self.had_unused || self.gathering.is_some() {
                let reached = node::leaves(&tensor)?;
                let ids = |all: &mut dyn Iterator<Item = &tch::Tensor>| {
                    all.map(|leaf| Ok(inspect(leaf)?.id)).collect::<Result<Vec<_>>>()
                };
                let (reached, own) = (ids(&mut reached.iter())?, ids(&mut leaves.iter().copied())?);
                let reached = FxHashSet::from_iter(reached);
                delivery.give_up_on(|number| !reached.contains(&own[number]))?;
            }
            let scaled = recording(true, || number::mul(&tensor, (weight / unit).into()))?;
            delivery.during(&leaves, || Ok(scaled.f_backward()?))?;
        }
        recording(false, || delivery.give_up_on(|_| true))?;
        for ((_, entry), leaf) in layout.trainable().zip(&leaves) {
            let note = inspect(leaf)?.note();
            note.map_or(Ok(()), Note::expect_no_lost_gradient)
                .map_err(|error| error.at(&entry.path))?;
        }
        let used = delivery.used();
        self.had_unused = used.contains(&false);
        Ok(Outcome { totals, loss: counts.then(|| (tensor.data(), weight)), used })
    }
}
