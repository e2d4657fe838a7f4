//! A model's replicas, and running work on all of them.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use super::call::{Call, Opening};
use super::gathering::Purpose;
use super::layout::Layout;
use super::revisions::Revisions;
use super::scatter::{over_list, share};
use super::sums::GradientBuckets;
use super::threads::ReplicaThreads;
use super::worker::ReplicaTensors;
use super::{Divisible, World, channel};
use crate::device::{AnyDevice, Replica};
use crate::error::{Error, ErrorKind, Result};
use crate::moves::ToDevice;
use crate::sys::autograd::recording;
use crate::sys::generator::{self, Reseeded};
use crate::sys::inspect::inspect;
use crate::sys::nccl::Communicators;
use crate::sys::read_only::ReadOnly;
use crate::sys::stream::Stream;
use crate::transfer::{Copying, InFlight, Request, transfer};

/// A value as a replica's closure sees it.
pub(super) type On<'id, X> = <X as ToDevice>::On<Replica<'id>>;

const READ_ONLY: &str = "a forward pass on replicas cannot write this parameter: keep it in a \
                         `RefCell` to have the replicas' writes merged, or write it between steps";

/// A model's replicas, and where they run.
pub(super) struct Replicas {
    pub threads: ReplicaThreads,
    pub world: World,
    pub layout: Layout,
    pub revisions: Revisions,
    pub workers: Vec<ReplicaTensors>,
    pub buckets: Arc<GradientBuckets>,
    /// NCCL's group of the devices.
    pub cards: Option<Arc<Communicators>>,
    /// What ranks divide their sums by, which suited the last step.
    pub unit: f64,
    /// The last batch's copies to the cards.
    uploads: InFlight,
}

/// A replica's number, its shard's rows, and those of this process's whole batch.
#[derive(Clone, Copy)]
pub(super) struct ShardSize {
    pub replica: usize,
    pub rows: usize,
    pub of: usize,
}

fn workers(layout: &Layout, devices: &[AnyDevice]) -> Result<(Revisions, Vec<ReplicaTensors>)> {
    let revisions = Revisions::of(layout)?;
    let workers = devices.iter().map(|&device| ReplicaTensors::new(layout, &revisions, device));
    let workers = workers.collect::<Result<_>>()?;
    Ok((revisions, workers))
}

impl Replicas {
    /// Replicas of a model on which the ranks agree.
    pub fn new(layout: Layout, devices: Vec<AnyDevice>, world: World) -> Result<Self> {
        let (mut revisions, workers) = workers(&layout, &devices)?;
        revisions.set_agreed();
        let buckets = Arc::new(GradientBuckets::new(&layout, &devices, &world)?);
        let (cards, threads) = (channel::group_of(&devices), ReplicaThreads::new(devices)?);
        let uploads = InFlight::default();
        Ok(Self { threads, world, layout, revisions, workers, buckets, cards, unit: 1.0, uploads })
    }

    /// Makes the replicas anew, for a model with other leaves.
    pub fn rebuild(&mut self, layout: Layout) -> Result<()> {
        let buckets = GradientBuckets::new(&layout, &self.threads.devices, &self.world)?;
        (self.revisions, self.workers) = workers(&layout, &self.threads.devices)?;
        (self.layout, self.buckets) = (layout, Arc::new(buckets));
        Ok(())
    }

    /// Begins the call of this `name` with the other ranks, if there are any. It may be one that ends a step.
    pub fn open(
        &self,
        name: &'static str,
        ends_step: bool,
        prepared: Result<()>,
    ) -> Result<Option<Arc<Call>>> {
        let (layout, device) = (&self.layout, self.threads.devices[0]);
        let scripts = self.workers[0].gathering.as_ref().map_or(0, |gathering| gathering.scripts());
        let is_usual = ends_step && layout.settings.ranks == 1;
        Call::open(&self.world, Opening { name, layout, device, is_usual, scripts }, prepared)
    }

    /// Has the replicas gather a sharded model's weights while `pass` runs them. The outer error is one
    /// that has ended the `call`.
    pub fn gathering<T>(
        &mut self,
        call: Option<&Arc<Call>>,
        purpose: Purpose<'_>,
        pass: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<Result<T>> {
        let all = Vec::from_iter(self.workers.iter().filter_map(|worker| worker.gathering.clone()));
        let streams = Stream::current_on(if all.is_empty() { &[] } else { &self.threads.devices })?;
        // Replicas read each other's weights on the streams for exchanges: after the writes so far, and before the next.
        let pairs = streams.iter().filter(|_| all.len() > 1);
        let pairs = pairs.map(|&own| Ok((own, Stream::for_exchanges(own.card())?)));
        let pairs = pairs.collect::<Result<Vec<_>>>()?;
        pairs.iter().try_for_each(|(own, beside)| beside.follow(&own.mark()?))?;
        all.iter().for_each(|gathering| gathering.open(call, purpose, &streams));
        let outcome = pass(self);
        let closed = all.iter().map(|gathering| gathering.close()).fold(Ok(()), Result::and);
        let closed =
            closed.and(pairs.iter().try_for_each(|(own, beside)| own.follow(&beside.mark()?)));
        match (closed, call) {
            (Err(error), Some(call)) => call.guard(|| Err(error)),
            (closed, _) => Ok(outcome.and_then(|value| closed.map(|()| value))),
        }
    }

    /// Runs `work` on each replica of `model` that gets rows of `batch`, and on the first `at_least`
    /// in any case. Returns their results in order.
    pub fn run<M: ToDevice<On<Replica<'static>>: Send>, X: Divisible<Shard: Send>, O: Send>(
        &mut self,
        model: &M,
        batch: &X,
        at_least: usize,
        work: impl Fn(
            &Layout,
            &mut ReplicaTensors,
            &On<'static, M>,
            On<'static, X::Shard>,
            ShardSize,
        ) -> Result<O>
        + Sync,
    ) -> Result<Vec<O>> {
        self.revisions.update(&self.layout)?;
        recording(false, || self.refresh_other_devices())?;
        let (threads, world) = (&self.threads, &self.world);
        let (shards, rows) =
            self.uploads.add(|| over_list(batch, &threads.devices, Copying::IfNeeded))?;
        let mut inputs = Vec::with_capacity(shards.len());
        for (replica, (worker, shard)) in self.workers.iter_mut().zip(shards).enumerate() {
            let part = ShardSize {
                replica,
                rows: share(rows, replica, threads.devices.len()).len(),
                of: rows,
            };
            let runs = part.rows > 0 || replica < at_least;
            inputs.push(if runs {
                Some((worker.replica(model)?, worker, shard, part))
            } else {
                None
            });
        }

        // One `manual_seed` gives every device and every process the same random numbers, and so the
        // same dropout masks. For the length of a call, each replica gets a seed of its own.
        let several = threads.devices.len() > 1 || world.size() > 1;
        let seed = several.then(generator::draw_seed).transpose()?;
        let (layout, revisions, rank) = (&self.layout, &self.revisions, world.rank());
        let _read_only = ReadOnly::new(Arc::clone(&self.layout.constant), READ_ONLY);
        let results = threads.run(inputs, |index, input| {
            let Some((replica, worker, shard, part)) = input else { return Ok(None) };
            worker.refresh(layout, revisions, threads.devices[0])?;
            worker.gathering.iter().try_for_each(|gathering| gathering.hold_outside())?;
            let shard = transfer(&shard, Request::to(worker.device, Copying::Never))?;
            let work = || work(layout, worker, &replica, shard, part).map(Some);
            let Some(seed) = seed else { return work() };
            let seed = |purpose: u8| FxBuildHasher.hash_one((seed, rank, index, purpose));
            let device = threads.devices[index];
            let _reseeded =
                (!device.is_cpu()).then(|| Reseeded::new(device, seed(0))).transpose()?;
            generator::with_own(seed(1), work)?
        })?;
        self.expect_unwritten()?;
        Ok(results.into_iter().flatten().collect())
    }

    /// A raw tch call can write the elements that a replica shares with the model.
    fn expect_unwritten(&self) -> Result<()> {
        for (position, entry) in self.layout.those(|entry| entry.is_state() && !entry.writable) {
            if inspect(&entry.tensor)?.version != self.revisions.version(position) {
                let message =
                    format!("it has been written through a raw tch call, and {READ_ONLY}");
                return Err(Error::new(ErrorKind::Invalid, message).at(&entry.path));
            }
        }
        Ok(())
    }
}
