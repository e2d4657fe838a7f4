//! Takes one replica's gradients as its backward pass makes them, and hands on each bucket that is complete.

use std::sync::{Arc, Mutex, MutexGuard};

use tch::Tensor;

use super::gathering::Gathering;
use super::replicas::ShardSize;
use super::summation::Summation;
use super::sums::Sum;
use crate::error::{Error, ErrorKind, Result};
use crate::locked::Locked;
use crate::sys::note::{GradientTaker, Note};
use crate::sys::storages::storages;

pub(super) struct Delivery {
    summation: Arc<Summation>,
    gathering: Option<Arc<Gathering>>,
    part: ShardSize,
    /// The gradients are those of the sum over items, divided by this.
    unit: f64,
    state: Mutex<State>,
}

struct State {
    /// That of each bucket, once it has a gradient.
    vectors: Vec<Option<Tensor>>,
    /// Whether each gradient has come, once that is known.
    used: Vec<Option<bool>>,
    /// For each bucket, how many it still waits for.
    missing: Vec<usize>,
}

impl Delivery {
    pub fn new(
        summation: &Arc<Summation>,
        gathering: Option<Arc<Gathering>>,
        part: ShardSize,
        unit: f64,
    ) -> Arc<Self> {
        let buckets = &summation.buckets;
        let state = Mutex::new(State {
            vectors: buckets.all.iter().map(|_| None).collect(),
            used: vec![None; buckets.of.len()],
            missing: buckets.all.iter().map(|(_, bucket)| bucket.members.len()).collect(),
        });
        Arc::new(Self { summation: Arc::clone(summation), gathering, part, unit, state })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.locked()
    }

    /// Runs `backward` while this takes the gradients of the trainable `leaves`.
    pub fn during(
        self: &Arc<Self>,
        leaves: &[&Tensor],
        backward: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let notes = leaves.iter().map(|leaf| Note::of(leaf)).collect::<Result<Vec<_>>>()?;
        let taker: Arc<dyn GradientTaker> = self.clone();
        (0..).zip(&notes).for_each(|(number, note)| note.set_taker(Some((taker.clone(), number))));
        let outcome = backward();
        notes.iter().for_each(|note| note.set_taker(None));
        outcome
    }

    /// Stops waiting for the gradients that will not come, of which `is_absent` tells.
    pub fn give_up_on(&self, is_absent: impl Fn(usize) -> bool) -> Result<()> {
        let open = |&number: &usize| self.state().used[number].is_none() && is_absent(number);
        let mut numbers = (0..self.summation.buckets.of.len()).rev().filter(open);
        numbers.try_for_each(|number| self.settle(number, None))
    }

    /// Whether the loss has reached each trainable parameter.
    pub fn used(&self) -> Vec<bool> {
        self.state().used.iter().map(|used| *used == Some(true)).collect()
    }

    fn settle(&self, number: usize, gradient: Option<Tensor>) -> Result<()> {
        let (mut state, (index, place)) = (self.state(), self.summation.buckets.of[number]);
        if state.used[number].replace(gradient.is_some()).is_some() {
            return Err(Error::new(
                ErrorKind::Invalid,
                "a parameter got its gradient in two backward passes",
            ));
        }
        let ((route, bucket), devices) =
            (&self.summation.buckets.all[index], &self.summation.setting.devices);
        let State { vectors, used, missing } = &mut *state;
        let vector = &mut vectors[index];
        if let Some(gradient) = &gradient {
            // Autograd may have given the same elements to others, which it has yet to reach.
            let is_own = storages(gradient)?.all(|storage| storage.users == 1);
            if let Some(own) = bucket.borrow(&[gradient])?.filter(|_| is_own) {
                *vector = Some(own);
            } else {
                let device = if route.pinned { route.device } else { devices[self.part.replica] };
                let blank = vector.take().map_or_else(|| bucket.blank(device), Ok)?;
                bucket.put(vector.insert(blank), place, Some(gradient))?;
            }
        }
        missing[index] -= 1;
        if missing[index] > 0 {
            return Ok(());
        }
        let sum = vector.take().map(|vector| Sum { vector, unit: self.unit });
        if let Some(Sum { vector, .. }) = &sum {
            let mut unused = (0..bucket.members.len())
                .filter(|&place| used[bucket.members[place].number] == Some(false));
            unused.try_for_each(|place| bucket.put(vector, place, None))?;
        }
        drop((state, gradient));
        self.summation.deliver(self.part.replica, self.part.of.min(devices.len()), index, sum)?;
        self.gathering.as_ref().map_or(Ok(()), |gathering| gathering.go_on())
    }
}

impl GradientTaker for Delivery {
    fn take(&self, number: usize, gradient: Tensor) -> Result<()> {
        // A recomputed stage gives an undefined one to each parameter that it has not used.
        self.settle(number, gradient.defined().then_some(gradient))
    }
}
