//! The data-parallel runner: its replicas, and running a closure on all of them.

use std::cell::Cell;
use std::hash::BuildHasher;

use super::crew::Crew;
use super::layout::Layout;
use super::scatter::{over_list, share};
use super::training::Progress;
use super::worker::Worker;
use super::{Divisible, GatherFrom, World};
use crate::device::{AnyDevice, Device, Replica};
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Result};
use crate::moves::{ToDevice, transfer};
use crate::shape::Shape;
use crate::sys::autograd::recording;
use crate::sys::generator::Reseeded;
use crate::tensor::Tensor;
use crate::tree::{Copying, Request};

/// Any error of a replica's closure, so that `?` works in it.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

/// A value as a replica's closure sees it.
pub(super) type On<'id, X> = <X as ToDevice>::On<Replica<'id>>;

/// Runs a model on several devices, and under `torchrun` in several processes, with the results
/// of one device.
///
/// It holds the model, on the first device, and keeps a replica of it on each device. An optimizer
/// updates that one model and the replicas copy it, so they stay bit-identical.
///
/// ```
/// use typetorch::optim::Sgd;
/// use typetorch::{nn::Linear, prelude::*};
///
/// let model: Linear<3, 1, Cpu> = Linear::new(Cpu);
/// let mut parallel = DataParallel::new(model, [AnyDevice::Cpu(0), AnyDevice::Cpu(1)])?;
/// let mut optimizer = Sgd::new(parallel.model(), 0.1)?;
///
/// let x: Tensor<S2<13, 3>, f32, Cpu> = Tensor::randn(Cpu);
/// let y: Tensor<S2<13, 1>, f32, Cpu> = Tensor::randn(Cpu);
/// let loss = parallel.step(&mut optimizer, &(x, y), |_, model, (x, y)| {
///     Ok(Loss::mean(model.forward(&x).mse_loss(&y), y.numel()))
/// })?;
/// assert!(loss > 0.0);
/// # Ok::<(), typetorch::Error>(())
/// ```
pub struct DataParallel<M> {
    pub(super) model: M,
    /// The model has been lent out, so anything in it may have changed.
    lent: Cell<bool>,
    pub(super) layout: Layout,
    pub(super) workers: Vec<Worker>,
    pub(super) crew: Crew,
    pub(super) world: World,
    /// The batches accumulated since the last step.
    pub(super) progress: Option<Progress>,
}

impl<M: ToDevice<On<Replica<'static>>: Send>> DataParallel<M> {
    /// Moves `model` to the first of `devices`, and replicates it on all. A device may be repeated.
    ///
    /// It [joins](World::join) the job that the process is part of, if any. Every rank then starts
    /// from rank 0's weights, and refuses a model of another structure.
    pub fn new<Source, D>(model: Source, devices: impl AsRef<[D]>) -> Result<Self>
    where
        Source: ToDevice<On<AnyDevice> = M>,
        D: Device,
    {
        let world = World::join()?;
        let devices: Vec<_> = devices.as_ref().iter().map(|device| device.to_any()).collect();
        let prepare = || {
            if devices.len() > 1 && devices.contains(&AnyDevice::Mps) {
                let message =
                    "libtorch crashes if several threads use MPS: make it the only device";
                return Err(Error::new(ErrorKind::Device, message));
            }
            let none =
                || Error::new(ErrorKind::Invalid, "data parallelism needs at least one device");
            let model = model.into_device(*devices.first().ok_or_else(none)?)?;
            Ok((Layout::of(&model)?, model))
        };
        let (layout, model) = world.agree(prepare())?;
        if world.size() > 1 {
            layout.compare(&world)?;
            layout.broadcast(&world)?;
        }
        let started = workers(&model, &layout, &devices)
            .and_then(|workers| Ok((workers, Crew::new(devices)?)));
        let (workers, crew) = world.agree(started)?;
        Ok(Self { model, lent: Cell::new(false), layout, workers, crew, world, progress: None })
    }

    /// The model, to save it or to make its optimizer.
    pub fn model(&self) -> &M {
        self.lent.set(true);
        &self.model
    }

    /// The model, to load, freeze, clip or switch it. The replicas follow at the next call.
    pub fn model_mut(&mut self) -> &mut M {
        self.lent.set(true);
        &mut self.model
    }

    /// Ends the replicas, and returns the model.
    pub fn into_model(self) -> M {
        self.model
    }

    /// The processes that train together.
    pub fn world(&self) -> &World {
        &self.world
    }

    /// Runs `forward` on each replica's shard of `batch`, without gradients, and gathers the
    /// results on the first device. It involves no other process and changes no buffer.
    pub fn infer<X, S: Shape, T: DType, F>(
        &mut self,
        batch: &X,
        forward: F,
    ) -> Result<Gathered<Tensor<S, T>>>
    where
        X: Divisible<Shard: Send>,
        AnyDevice: GatherFrom<Vec<Tensor<S, T>>>,
        F: for<'id> Fn(
                Replica<'id>,
                &On<'id, M>,
                On<'id, X::Shard>,
            ) -> Result<Tensor<S, T, Replica<'id>>, Failure>
            + Sync,
    {
        self.infer_any(batch, |device, model, shard| {
            Ok(forward(device, model, shard)?.erase_device())
        })
    }

    /// As [`infer`](Self::infer), for a result that is a struct or a tuple. The closure ends with
    /// [`erase_device`](ToDevice::erase_device), which lets its tensors leave the replica.
    pub fn infer_any<X, Y: Send, F>(&mut self, batch: &X, forward: F) -> Result<Gathered<Y>>
    where
        X: Divisible<Shard: Send>,
        AnyDevice: GatherFrom<Vec<Y>>,
        F: for<'id> Fn(Replica<'id>, &On<'id, M>, On<'id, X::Shard>) -> Result<Y, Failure> + Sync,
    {
        self.follow_model()?;
        // With no rows at all, the first replica still runs, so that the result has its shape.
        let results = self.run(batch, 1, |worker, model, shard, _| {
            recording(false, || forward(worker.device, model, shard)).map_err(from_closure)
        })?;
        self.crew.devices[0].whole(&results.into_iter().map(|(result, _)| result).collect())
    }

    /// Brings the replicas up to date with whatever was done to the model.
    pub(super) fn follow_model(&mut self) -> Result<()> {
        if self.lent.get() && !self.layout.fits(&self.model)? {
            if self.progress.take().is_some() {
                let message = "a tensor of the model was replaced, frozen or unfrozen while gradients were \
                               accumulating, so they were dropped: do that after the step";
                return Err(Error::new(ErrorKind::Invalid, message));
            }
            let layout = Layout::of(&self.model)?;
            (self.workers, self.layout) =
                (workers(&self.model, &layout, &self.crew.devices)?, layout);
        } else if self.lent.get() {
            self.workers.iter_mut().for_each(|worker| worker.stale = true);
        }
        self.lent.set(false);
        Ok(())
    }

    /// Runs `work` on each replica that gets rows of `batch`, and on the first `at_least` in any
    /// case. Returns their results, each with its number of rows.
    pub(super) fn run<X: Divisible<Shard: Send>, O: Send>(
        &mut self,
        batch: &X,
        at_least: usize,
        work: impl Fn(&mut Worker, &On<'static, M>, On<'static, X::Shard>, Part) -> Result<O> + Sync,
    ) -> Result<Vec<(O, usize)>> {
        let (home, count) = (self.crew.devices[0], self.workers.len());
        let _reseeded = self.reseed()?;
        let (shards, rows) = over_list(batch, &self.crew.devices, Copying::IfNeeded)?;
        let mut inputs = Vec::with_capacity(count);
        for (index, (worker, shard)) in self.workers.iter_mut().zip(shards).enumerate() {
            let part = Part { rows: share(rows, index, count).len(), of: rows };
            let runs = part.rows > 0 || index < at_least;
            inputs.push(if runs {
                Some((worker.replica(&self.model)?, worker, shard, part))
            } else {
                None
            });
        }
        let results = self.crew.run(inputs, |input| {
            let Some((replica, worker, shard, part)) = input else { return Ok(None) };
            worker.refresh(home)?;
            let result = work(
                worker,
                &replica,
                transfer(&shard, Request::to(worker.device, Copying::Never))?,
                part,
            )?;
            Ok(Some((result, part.rows)))
        })?;
        Ok(results.into_iter().flatten().collect())
    }

    /// One `manual_seed` gives every GPU and every process the same random numbers, and so the same
    /// dropout masks. For the length of a call, each generator gets a seed of its own.
    fn reseed(&self) -> Result<Vec<Reseeded>> {
        let physical =
            |&device: &AnyDevice| if device.is_cpu() { AnyDevice::Cpu(0) } else { device };
        let mut generators: Vec<_> = self.crew.devices.iter().map(physical).collect();
        generators.sort_unstable();
        generators.dedup();
        if generators.len() == 1 && self.world.size() == 1 {
            return Ok(Vec::new());
        }
        let drawn =
            tch::Tensor::f_randint(i64::MAX, [1], tch::kind::INT64_CPU)?.f_int64_value(&[0])?;
        let seed = |device| rustc_hash::FxBuildHasher.hash_one((drawn, self.world.rank(), device));
        generators.into_iter().map(|device| Reseeded::new(device, seed(device))).collect()
    }
}

/// A shard's rows, and those of this process's whole batch.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub rows: usize,
    pub of: usize,
}

/// The replicas' results `Y`, joined.
type Gathered<Y> = <AnyDevice as GatherFrom<Vec<Y>>>::Whole;

fn workers<M: ToDevice>(model: &M, layout: &Layout, devices: &[AnyDevice]) -> Result<Vec<Worker>> {
    devices
        .iter()
        .enumerate()
        .map(|(index, &device)| Worker::new(model, layout, device, index == 0))
        .collect()
}

pub(super) fn from_closure(failure: Failure) -> Error {
    let causes =
        std::iter::successors(Some(&*failure as &dyn std::error::Error), |error| error.source());
    let text = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
    let kind = failure.downcast_ref::<Error>().map(Error::kind).or_else(|| Error::kind_in(&text));
    Error::new(kind.unwrap_or(ErrorKind::Replica), text)
}
