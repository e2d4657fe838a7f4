//! One replica's forward and backward pass.

use super::Loss;
use super::buckets::Buckets;
use super::layout::Layout;
use super::replicas::ShardSize;
use super::worker::ReplicaTensors;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::optim::expect_room;
use crate::sys::autograd::{clear_gradient, recording, set_gradient};
use crate::sys::inspect::inspect;
use crate::sys::note::Note;
use crate::sys::number;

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

/// What a replica made of its shard.
pub(super) struct Outcome {
    pub totals: Totals,
    /// Whether the loss reached each trainable parameter.
    pub used: Vec<bool>,
    /// Its buckets hold the gradient of the sum over items, divided by this. `None` if it left them alone.
    pub unit: Option<f64>,
}

impl ReplicaTensors {
    /// Runs `forward`, and adds the gradient of its loss to the buckets. The first replica's hold
    /// that of the step's `earlier` batches.
    pub fn backward(
        &mut self,
        layout: &Layout,
        earlier: Totals,
        part: ShardSize,
        ranks: usize,
        forward: impl FnOnce() -> Result<Loss>,
    ) -> Result<Outcome> {
        let outcome = recording(true, || self.differentiate(layout, earlier, part, ranks, forward));
        // Only the buckets keep the gradients. A panic skips this, so the next pass begins with it too.
        self.clear_gradients(layout).and(outcome)
    }

    fn clear_gradients(&self, layout: &Layout) -> Result<()> {
        layout.trainable().try_for_each(|(position, _)| clear_gradient(&self.leaves[position]))
    }

    fn differentiate(
        &mut self,
        layout: &Layout,
        earlier: Totals,
        part: ShardSize,
        ranks: usize,
        forward: impl FnOnce() -> Result<Loss>,
    ) -> Result<Outcome> {
        self.clear_gradients(layout)?;
        let Loss { tensor, items, scale } = forward()?;
        for (position, entry) in layout.trainable() {
            scale
                .map_or(Ok(()), |_| expect_room(&entry.tensor))
                .map_err(|error| error.at(&entry.path))?;
            if inspect(&self.leaves[position])?.has_gradient {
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
        // A mean over nothing is NaN, and counts for nothing.
        if items == Some(0) {
            return Ok(Outcome { totals, used: Vec::new(), unit: None });
        }

        // A sum over items could overflow half-precision gradients, so it is divided by a guess at the
        // step's items so far. When the guess is right, as it usually is, nothing is scaled afterwards.
        let guess = weight * part.of as f64 / part.rows as f64 * ranks as f64;
        let unit = items.map_or(1.0, |_| earlier.items + guess) / scale.unwrap_or(1.0);
        let buckets = match &mut self.buckets {
            Some(buckets) => buckets,
            none => none.insert(Buckets::new(layout, self.device.to_any(), ranks)?),
        };
        match part.replica {
            0 if earlier.items + earlier.sums > 0.0 => buckets.scale(earlier.divisor() / unit)?,
            0 => {}
            _ => buckets.zero()?,
        }
        let mut versions = Vec::with_capacity(buckets.gradients.len());
        for ((position, _), gradient) in layout.trainable().zip(&buckets.gradients) {
            set_gradient(&self.leaves[position], Some(gradient))?;
            versions.push(inspect(gradient)?.version);
        }
        if tensor.requires_grad() {
            number::mul(&tensor, (weight / unit).into())?.f_backward()?;
        }
        let mut used = Vec::with_capacity(versions.len());
        for (((position, entry), gradient), before) in
            layout.trainable().zip(&buckets.gradients).zip(versions)
        {
            let note = inspect(&self.leaves[position])?.note();
            note.map_or(Ok(()), Note::expect_no_lost_gradient)
                .map_err(|error| error.at(&entry.path))?;
            used.push(inspect(gradient)?.version != before);
        }
        let totals = Totals { loss: tensor.f_double_value(&[])? * weight, ..totals };
        Ok(Outcome { totals, used, unit: Some(unit) })
    }
}
