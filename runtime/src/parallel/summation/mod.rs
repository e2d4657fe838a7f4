//! Sums one batch's gradients over replicas and ranks, each bucket while the backward pass goes on.
//!
//! The replica that is the last to deliver a bucket starts its sum. The order of the terms is fixed, so the
//! result does not depend on which that is.

mod ranks;

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tch::{Kind, Tensor};

use super::call::{Call, on_streams};
use super::channel::{self, Channel};
use super::sums::{GradientBuckets, Sum};
use super::transit::Transit;
use crate::device::AnyDevice;
use crate::error::Result;
use crate::locked::Locked;
use crate::sys::Exchange;
use crate::sys::nccl::Communicators;
use crate::sys::stream::Stream;

/// How long a replica that is ahead waits for the others. They may be held up by its very wait, if they
/// share one of autograd's threads with it.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub(super) struct Summation {
    pub buckets: Arc<GradientBuckets>,
    pub setting: Setting,
    /// The caller's, which autograd's threads lack on the cards that are not theirs.
    streams: Vec<Stream>,
    state: Mutex<State>,
    progress: Condvar,
}

pub(super) struct Setting {
    pub devices: Vec<AnyDevice>,
    pub cards: Option<Arc<Communicators>>,
    pub call: Option<Arc<Call>>,
    /// It is the last batch of its step, so the model's copies exchange their gradients.
    pub last: bool,
    /// The unit in which ranks send their sums.
    pub unit: f64,
    /// A replica that gets ahead waits, so that sharded gradients do not pile up.
    pub paced: bool,
}

struct State {
    /// For each bucket, what the replicas have delivered, until it is summed.
    delivered: Vec<Vec<(usize, Option<Sum>)>>,
    /// For each replica, the bytes of that.
    waiting: Vec<usize>,
    paced: bool,
    summed: Vec<bool>,
    /// This rank's sums for the ranks that own them.
    unsent: Vec<Option<Sum>>,
    /// The buckets below this have yet to go to the other copies of the model.
    unshared: usize,
    flights: VecDeque<Flight>,
    totals: Vec<Option<Sum>>,
}

/// A bucket on its way, and the sum that arrives here.
struct Flight(usize, Transit, Option<Sum>);

impl Summation {
    /// `totals` has what the step's earlier batches have left, if there were any.
    pub fn new(
        buckets: Arc<GradientBuckets>,
        setting: Setting,
        mut totals: Vec<Option<Sum>>,
    ) -> Result<Self> {
        let count = buckets.all.len();
        totals.resize_with(count, || None);
        let state = State {
            delivered: (0..count).map(|_| Vec::new()).collect(),
            waiting: vec![0; setting.devices.len()],
            paced: setting.paced,
            summed: vec![false; count],
            unsent: (0..count).map(|_| None).collect(),
            unshared: count,
            flights: VecDeque::new(),
            totals,
        };
        let (streams, state) = (Stream::current_on(&setting.devices)?, Mutex::new(state));
        Ok(Self { buckets, setting, streams, state, progress: Condvar::new() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.locked()
    }

    fn channel(&self, pick: fn(&channel::Channels) -> &Option<Channel>) -> Option<&Channel> {
        pick(&self.setting.call.as_ref()?.channels).as_ref()
    }

    /// Runs `work` on the caller's streams. With several ranks, its failure ends the call on all.
    fn exchange<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let mut state = self.state();
        let place = (AnyDevice::Cpu(0), &self.streams[..]);
        on_streams(self.setting.call.as_deref(), place, || work(&mut state))
    }

    /// Takes a `replica`'s part of a bucket, which is `None` if its loss did not reach that. There are as
    /// many parts as replicas with rows: `running`.
    pub fn deliver(
        &self,
        replica: usize,
        running: usize,
        bucket: usize,
        part: Option<Sum>,
    ) -> Result<()> {
        let Setting { devices, call, .. } = &self.setting;
        // Replicas on the host keep all cores busy, and their sums are faster on all of them afterwards.
        let is_eager =
            call.is_some() || self.setting.paced || !devices.iter().all(|one| one.is_cpu());
        self.exchange(|state| {
            state.waiting[replica] +=
                part.as_ref().map_or(0, |_| self.buckets.all[bucket].1.bytes());
            state.delivered[bucket].push((replica, part));
            if is_eager && state.delivered[bucket].len() == running {
                self.sum_replicas(state, bucket)?;
                self.progress.notify_all();
                self.share_ready(state)?;
            }
            Ok(())
        })?;
        let is_ahead = |state: &State, replica: usize| state.waiting[replica] > self.buckets.window;
        // Replicas that fill their buckets in different orders can all be ahead.
        let waits = |state: &mut State| {
            state.paced
                && is_ahead(state, replica)
                && !(0..running).all(|other| is_ahead(state, other))
        };
        let waited = self.progress.wait_timeout_while(self.state(), LONGEST_WAIT, waits);
        let (mut state, waited) = waited.unwrap_or_else(PoisonError::into_inner);
        state.paced &= !waited.timed_out();
        Ok(())
    }

    /// Has no replica wait any more, since one will deliver nothing.
    pub fn stop_pacing(&self) {
        self.state().paced = false;
        self.progress.notify_all();
    }

    fn sum_replicas(&self, state: &mut State, index: usize) -> Result<()> {
        let ((route, bucket), devices) = (&self.buckets.all[index], &self.setting.devices);
        let mut parts = Vec::from_iter(devices.iter().map(|_| None));
        for (replica, part) in std::mem::take(&mut state.delivered[index]) {
            state.waiting[replica] -= part.as_ref().map_or(0, |_| bucket.bytes());
            parts[replica] = part;
        }
        state.summed[index] = true;
        if route.owner.is_some() && self.channel(|all| &all.within).is_some() {
            state.unsent[index] = parts.remove(0);
            return Ok(());
        }
        let on_the_way = self.buckets.on_the_way(bucket.kind, false);
        let are_apart = !route.pinned && parts.iter().flatten().count() > 1;
        let Some(cards) = self.setting.cards.as_ref().filter(|_| are_apart) else {
            return parts.into_iter().flatten().try_for_each(|mut part| {
                if part.vector.device() != route.device.into() {
                    part.vector = part.vector.f_to_kind(on_the_way)?.f_to(route.device.into())?;
                }
                part.in_kind(bucket.kind)?.add_to(&mut state.totals[index])
            });
        };
        let unit = parts.iter().flatten().map(|part| part.unit).fold(0.0, f64::max);
        let term = |(part, &device): (Option<Sum>, _)| {
            let part = part.map_or_else(
                || Ok(Sum { vector: bucket.zeros(device)?, unit }),
                |x| x.in_unit(unit),
            )?;
            Ok(part.in_kind(on_the_way)?.vector)
        };
        let mut terms = parts.into_iter().zip(devices).map(term).collect::<Result<Vec<_>>>()?;
        let root = route.owner.unwrap_or(0);
        let transit = channel::between_cards(cards, &terms, Exchange::SumTo(root))?;
        let sum = Sum { vector: terms.swap_remove(root), unit };
        state.flights.push_back(Flight(index, transit, Some(sum)));
        self.land_older(state, index)
    }

    /// Lands flights until those before the newest, which is of the bucket `index`, fit in the window.
    fn land_older(&self, state: &mut State, index: usize) -> Result<()> {
        let bytes = |flight: &Flight| self.buckets.all[flight.0].1.bytes();
        while self.buckets.all[index].0.owner.is_some()
            && state.flights.len() > 1
            && state.flights.iter().map(bytes).sum::<usize>() > self.buckets.window
        {
            self.land(state, 1)?;
        }
        Ok(())
    }

    /// Ends up to `count` of the oldest flights.
    fn land(&self, state: &mut State, count: usize) -> Result<()> {
        for Flight(index, transit, sum) in state.flights.drain(..count.min(state.flights.len())) {
            transit.finish()?;
            let Some(mut sum) = sum else { continue };
            if sum.vector.f_kind()? == Kind::BFloat16 {
                let kind = self.buckets.all[index].1.kind;
                sum = sum.in_kind(if kind == Kind::Half { Kind::Float } else { kind })?;
            }
            sum.add_to(&mut state.totals[index])?;
        }
        Ok(())
    }

    /// Ends the batch, once the replicas have. Returns each bucket's total, and with several ranks the sum
    /// of the summaries that they `write`.
    pub fn finish(
        &self,
        write: impl Fn(&Tensor) -> Result<()>,
    ) -> Result<(Vec<Option<Sum>>, Vec<f64>)> {
        let mut summary = self.exchange(|state| {
            for index in (0..state.summed.len()).rev() {
                if !state.summed[index] {
                    self.sum_replicas(state, index)?;
                }
            }
            self.share_ready(state)?;
            self.share_sharded(state)?;
            let summary = self.setting.call.as_ref().map(|_| self.start_summary(state, write));
            let summary = summary.transpose()?;
            self.land(state, usize::MAX)?;
            // This is the step's wait for the device.
            let Some((vector, transit)) = summary else { return Ok(Vec::new()) };
            transit.finish()?;
            Ok(Vec::<f64>::try_from(vector.f_to(tch::Device::Cpu)?.f_to_kind(Kind::Double)?)?)
        })?;
        if let Some(call) = &self.setting.call {
            self.usual_channel().map_or_else(|| call.meet(&mut [1.0], &mut summary), |_| Ok(()))?;
        }
        Ok((std::mem::take(&mut self.state().totals), summary))
    }
}
