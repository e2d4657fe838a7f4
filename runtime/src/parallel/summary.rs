//! What the ranks tell each other of a batch, as numbers that one sum combines.
//!
//! They travel at the end of a bucket, which may be of `f32`. So but for the loss, each is a bit or a byte,
//! whose sum over up to 65,535 ranks is exact.

use tch::{Kind, Tensor};

use super::World;
use super::backward::{Outcome, Totals};
use super::checksum::Checksum;
use super::layout::{Layout, ModelLeaf};
use crate::error::Result;
use crate::sys::number;
use crate::sys::stream::queue_copies;

/// The positions of the numbers that are worked out on a device. Each vote is `BITS` long.
const LOSS: i64 = 0;
const VOTES: usize = 1;
const BITS: usize = 32;

/// What the replicas made of one batch: this process's, and once the ranks have summed theirs the job's.
pub(super) struct Summary {
    pub totals: Totals,
    pub rows: f64,
    /// No lower rank has rows.
    pub leads: bool,
    /// Whether this or an earlier batch has reached each trainable parameter.
    pub used: Vec<bool>,
    /// Whether each merged leaf was written.
    pub changed: Vec<bool>,
}

/// The numbers' meanings, for one layout.
#[derive(Clone, Copy)]
pub(super) struct Format {
    rank: usize,
    size: usize,
    /// If the job has several copies of a sharded model, how many ranks each has. Else 0.
    holders: usize,
    trainable: usize,
    merged: usize,
}

/// What a rank must have like the others.
pub(super) struct Votes {
    /// How far the step has come.
    pub progress: Checksum,
    /// The values that all ranks have, and those that it holds for its copy of the model.
    pub common: Checksum,
    pub held: Option<Checksum>,
}

/// On which of those all ranks agree.
pub(super) struct Agreement {
    pub progress: bool,
    pub values: bool,
}

impl Format {
    pub fn of(layout: &Layout, world: &World) -> Self {
        let (rank, size, ranks) = (world.rank(), world.size(), layout.settings.ranks);
        let holders = if (2..size).contains(&ranks) { ranks } else { 0 };
        let merged = layout.those(ModelLeaf::is_merged).count();
        Self { rank, size, holders, trainable: layout.trainable().count(), merged }
    }

    /// The holder whose tensors this rank must have like other ranks, if there is one.
    pub fn holder(self) -> Option<usize> {
        self.rank.checked_rem(self.holders)
    }

    fn votes(self) -> usize {
        (2 + self.holders) * BITS
    }

    pub fn len(self) -> usize {
        VOTES + self.votes() + 1 + 5 * 8 + self.trainable + self.merged + self.size
    }

    /// Writes this rank's numbers to `vector`, without waiting for its device. The loss is divided by `unit`.
    /// A rank that has failed has no `report`.
    pub fn write(
        self,
        vector: &Tensor,
        report: Option<(&Summary, &Votes, &[Outcome])>,
        unit: f64,
    ) -> Result<()> {
        let mut numbers = vec![0.0; VOTES + self.votes()];
        numbers.push(f64::from(report.is_none()));
        let mut on_cards = Vec::new();
        if let Some((Summary { totals, rows, used, changed, .. }, votes, _)) = report {
            let held = votes.held.as_ref().zip(self.holder().map(|holder| 2 + holder));
            for (checksum, vote) in
                [(&votes.progress, 0), (&votes.common, 1)].into_iter().chain(held)
            {
                let at = VOTES + vote * BITS;
                let bit = |bit: usize| (checksum.on_host >> (BITS + bit) & 1) as f64;
                (0..BITS).for_each(|index| numbers[at + index] = bit(index));
                on_cards.extend(checksum.on_card.as_ref().map(|sum| (at, checksum.on_host, sum)));
            }
            let counts = [*rows, totals.items, totals.means, totals.sums, totals.scaled];
            numbers.extend(
                counts.iter().flat_map(|&count| (count as u64).to_le_bytes()).map(f64::from),
            );
            numbers.extend(used.iter().chain(changed).copied().map(f64::from));
            numbers.extend((0..self.size).map(|rank| f64::from(rank == self.rank && *rows > 0.0)));
        }
        numbers.resize(self.len(), 0.0);
        let (kind, device) = (vector.f_kind()?, vector.device());
        queue_copies(&[(
            vector.shallow_clone(),
            Tensor::f_from_slice(&numbers)?.f_to_kind(kind)?,
        )])?;

        for (at, on_host, sum) in on_cards {
            let shifts = number::arange(BITS as i64, 64, (Kind::Int64, sum.device()))?;
            let shifted =
                number::add(sum, (on_host as i64).into())?.f_bitwise_right_shift(&shifts)?;
            vector
                .f_narrow(0, at as i64, BITS as i64)?
                .f_copy_(&number::and(&shifted, 1.into())?)?;
        }
        for (loss, weight) in report.iter().flat_map(|report| report.2).flat_map(|own| &own.loss) {
            let share = number::mul(&loss.f_to(device)?.f_to_kind(kind)?, (weight / unit).into())?;
            drop(vector.f_get(LOSS)?.f_add_(&share)?);
        }
        Ok(())
    }

    /// What the sums of all ranks' `numbers` say. `None` if a rank has failed.
    pub fn read(self, numbers: &[f64], unit: f64) -> Option<(Summary, Agreement)> {
        let (votes, rest) = numbers[VOTES..].split_at(self.votes());
        let (counts, flags) = rest[1..].split_at(5 * 8);
        let is_among = |ranks: usize| move |&bit: &f64| bit == 0.0 || bit == ranks as f64;
        let (common, held) = votes[BITS..].split_at(BITS);
        let agreement = Agreement {
            progress: votes[..BITS].iter().all(is_among(self.size)),
            values: common.iter().all(is_among(self.size))
                && held.iter().all(is_among(self.size / self.holders.max(1))),
        };
        let count = |index: usize| {
            counts[index * 8..][..8].iter().rfold(0.0, |sum, byte| sum * 256.0 + byte)
        };
        let [rows, items, means, sums, scaled] = [0, 1, 2, 3, 4].map(count);
        let totals = Totals { loss: numbers[LOSS as usize] * unit, items, means, sums, scaled };
        let mut flags = flags.iter().map(|&ranks| ranks > 0.0);
        let [used, changed] =
            [self.trainable, self.merged].map(|count| flags.by_ref().take(count).collect());
        let leads = !flags.take(self.rank).any(|has_rows| has_rows);
        (rest[0] == 0.0).then_some((Summary { totals, rows, leads, used, changed }, agreement))
    }
}
