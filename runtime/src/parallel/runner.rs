//! `DataParallel`: the calls that users make.

use super::gathering::Purpose;
use super::gradient::Accumulated;
use super::layout::Layout;
use super::merge::Merged;
use super::replicas::{On, Replicas};
use super::{Divisible, GatherFrom, Loss, ParallelOptions, World, agreement, division};
use crate::device::{AnyDevice, Device, Replica};
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Result};
use crate::moves::ToDevice;
use crate::optim::Optimizer;
use crate::parameters::Parameters;
use crate::shape::Shape;
use crate::sys::autograd::{clear_gradient, recording};
use crate::sys::stream;
use crate::tensor::Tensor;
use crate::tree::{replace_by_id, with_same_tensors};

/// Any error of a replica's closure, so that `?` works in it.
pub type Failure = Box<dyn std::error::Error + Send + Sync>;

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
///
/// # Errors
/// A failure or a panic on any replica or rank is an error that names it, and changes no weight. An
/// error of the closure's own is its [`source`](std::error::Error::source).
#[doc(alias("DistributedDataParallel", "DDP"))]
pub struct DataParallel<M> {
    model: M,
    replicas: Replicas,
    /// The batches since the last step. The parameters' notes say whether those still count.
    accumulated: Option<Accumulated>,
}

impl<M: ToDevice<On<Replica<'static>>: Send>> DataParallel<M> {
    /// Moves `model` to the first of `devices`, and replicates it on all. A device may be repeated.
    /// Gradients that the model has are dropped.
    ///
    /// It [joins](World::join) the job that the process is part of, if any. Every rank then starts
    /// from rank 0's weights, and refuses a model of another structure.
    pub fn new<Source, D>(model: Source, devices: impl AsRef<[D]>) -> Result<Self>
    where
        Source: ToDevice<On<AnyDevice> = M>,
        D: Device,
    {
        Self::new_with(model, devices, &ParallelOptions::new())
    }

    /// As [`new`](Self::new), with options such as sharding. A `model` that is to be sharded may be an
    /// [`outline`](crate::outline()), of which each rank then reads or makes its own share alone.
    pub fn new_with<Source, D>(
        model: Source,
        devices: impl AsRef<[D]>,
        options: &ParallelOptions,
    ) -> Result<Self>
    where
        Source: ToDevice<On<AnyDevice> = M>,
        D: Device,
    {
        let world = World::join()?;
        world.begin("`DataParallel::new`", &mut [])?;
        let devices: Vec<_> = devices.as_ref().iter().map(|device| device.to_any()).collect();
        let prepare = || {
            if devices.len() > 1 && devices.contains(&AnyDevice::Mps) {
                let message =
                    "libtorch crashes if several threads use MPS: make it the only device";
                return Err(Error::new(ErrorKind::Device, message));
            }
            let none =
                || Error::new(ErrorKind::Invalid, "data parallelism needs at least one device");
            let first = *devices.first().ok_or_else(none)?;
            let settings = options.settle(&world, devices.len())?;
            let given: M = match settings.owners {
                1 => model.into_device(first)?,
                _ => model.erase_device(),
            };
            let whole = Layout::of(&given, settings, &Default::default())?;
            whole.trainable().try_for_each(|(_, entry)| clear_gradient(&entry.tensor))?;
            let (model, owners) = division::divide(given, &whole, &devices, &world)?;
            Ok((whole, Layout::of(&model, settings, &owners)?, model))
        };
        let (whole, layout, model) = world.fail_together(prepare())?;
        if world.size() > 1 {
            agreement::compare_layouts(&layout.description, &world)?;
            agreement::start_from_rank_0(&whole, &layout, &world)?;
        }
        let replicas = division::expect_no_old_handles(whole, &layout)
            .and_then(|()| Replicas::new(layout, devices, world.clone()));
        let replicas = world.fail_together(replicas)?;
        Ok(Self { model, replicas, accumulated: None })
    }

    /// The model, to save it or to make its optimizer. The replicas follow any write to its tensors,
    /// also through a handle that is kept. If it is sharded over ranks, to read another's tensor is an error.
    pub fn model(&self) -> &M {
        &self.model
    }

    /// The model, to load, freeze, clip or switch it. The replicas follow at the next call.
    pub fn model_mut(&mut self) -> &mut M {
        &mut self.model
    }

    /// Ends the replicas, and returns the model.
    pub fn into_model(self) -> M {
        self.model
    }

    /// An independent copy of the model on `device`, with all its values though it is sharded. If that is
    /// over ranks, all must call it.
    #[doc(alias("summon_full_params", "full_tensor"))]
    pub fn whole_model<D: Device>(&self, device: D) -> Result<M::On<D>> {
        let Replicas { world, layout, .. } = &self.replicas;
        let (mut source, mut outcome, mut values) =
            (with_same_tensors(&self.model)?, Ok(()), Vec::new());
        if layout.settings.ranks > 1 {
            world.begin("`whole_model`", &mut [])?;
            let layout = world.fail_together(layout.next(&self.model))?;
            agreement::compare_layouts(&layout.description, world)?;
            for entry in &layout.entries {
                let Some(holder) = layout.holder(entry) else { continue };
                let (value, meta) =
                    (agreement::of_rank(holder, entry, world, &mut outcome)?, entry.meta()?);
                values.push((meta.id, value.f_set_requires_grad(meta.trainable)?));
            }
            world.fail_together(outcome)?;
        }
        let values = rustc_hash::FxHashMap::from_iter(values);
        replace_by_id(&mut source, |id| Some((values.get(&id)?, AnyDevice::Cpu(0))))?;
        source.to_device(device)
    }

    /// The processes that train together.
    pub fn world(&self) -> &World {
        &self.replicas.world
    }

    /// One training step: [`backward`](Self::backward), then the optimizer's step.
    ///
    /// If a replica fails or panics, on any rank, the error names its device. After any error the
    /// weights and buffers are as they were.
    pub fn step<X, F>(&mut self, optimizer: &mut impl Optimizer, batch: &X, loss: F) -> Result<f64>
    where
        M: Parameters,
        X: Divisible<Shard: Send>,
        F: for<'id> Fn(Replica<'id>, &On<'id, M>, On<'id, X::Shard>) -> Result<Loss, Failure>
            + Sync,
    {
        let (Accumulated { totals, used, .. }, merged) = self.train(batch, loss, true)?;
        let stepped = if totals.scaled > 0.0 {
            let message = "a scaled loss may overflow, and `step` would not skip that: call `backward`, \
                           and then the scaler's `step`";
            Err(Error::new(ErrorKind::Invalid, message))
        } else if used.contains(&true) {
            optimizer.step(&mut self.model)
        } else {
            Ok(())
        };
        if let Err(error) = stepped {
            // The step's own error is the one to report.
            let _ = merged.undo(&self.replicas.layout);
            return Err(error);
        }
        Ok(totals.mean_loss())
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
        Ok(self.train(batch, loss, true)?.0.totals.mean_loss())
    }

    /// As [`backward`](Self::backward), but the next batch adds to the gradient. Returns the loss so
    /// far. A failure, `clear_gradients` and an optimizer's step each end the accumulation.
    ///
    /// Several ranks exchange nothing large until the last batch, which goes to `backward` or
    /// [`step`](Self::step). Until then, to read, clip or step on their gradient is an error.
    #[doc(alias("no_sync"))]
    pub fn accumulate<X, F>(&mut self, batch: &X, loss: F) -> Result<f64>
    where
        X: Divisible<Shard: Send>,
        F: for<'id> Fn(Replica<'id>, &On<'id, M>, On<'id, X::Shard>) -> Result<Loss, Failure>
            + Sync,
    {
        let (accumulated, _) = self.train(batch, loss, false)?;
        Ok(self.accumulated.insert(accumulated).totals.mean_loss())
    }

    /// Runs `forward` on each replica's shard of `batch`, without gradients, and gathers the
    /// results on the first device. It changes no buffer. It involves no other process, unless the
    /// model is sharded over ranks: then all must call it.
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
        let followed = self.follow_model();
        let Self { model, replicas, .. } = self;
        let call = match replicas.layout.settings.ranks {
            1 => followed.map(|()| None),
            _ => replicas.open("`infer`", false, followed),
        }?;
        let mut results = replicas.gathering(call.as_ref(), Purpose::Inference, |replicas| {
            // With no rows at all, the first replica still runs, so that the result has its shape.
            replicas.run(model, batch, 1, |_, worker, model, shard, _| {
                recording(false, || forward(worker.device, model, shard)).map_err(from_closure)
            })
        })?;
        if let Some(call) = call {
            call.guard(|| stream::finish(call.channels.device))?;
            let mut failures = [f64::from(results.is_err())];
            call.meet(&mut failures, &mut [])?;
            call.close(false)?;
            results = if failures == [0.0] { results } else { call.world().fail_together(results) };
        }
        let results = results?;
        self.replicas.threads.devices[0].whole(&results, super::join::ShardSource::Replicas)
    }

    /// Adds `batch` to the gradient, as the `last` of its step or not.
    fn train<X: Divisible<Shard: Send>>(
        &mut self,
        batch: &X,
        loss: impl Fn(Replica<'static>, &On<'static, M>, On<'static, X::Shard>) -> Result<Loss, Failure>
        + Sync,
        last: bool,
    ) -> Result<(Accumulated, Merged)> {
        let (followed, earlier) = (self.follow_model(), self.accumulated.take());
        self.replicas.train(
            &self.model,
            batch,
            followed.map(|()| earlier),
            last,
            |device, model, shard| loss(device, model, shard).map_err(from_closure),
        )
    }

    /// Makes the replicas anew if the model has other leaves than they were made for.
    fn follow_model(&mut self) -> Result<()> {
        if self.replicas.layout.fits(&self.model)? {
            return Ok(());
        }
        if self.accumulated.take().is_some() && self.replicas.take_gradient()?.contains(&true) {
            let message = "a tensor of the model was replaced, frozen or unfrozen while gradients were \
                           accumulating, so they were dropped: do that after the step";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        self.replicas.rebuild(self.replicas.layout.next(&self.model)?)
    }
}

/// The replicas' results `Y`, joined.
type Gathered<Y> = <AnyDevice as GatherFrom<Vec<Y>>>::Whole;

/// Keeps the closure's error as the source, with the kind, path and data of ours in its chain.
fn from_closure(failure: Failure) -> Error {
    let first: &(dyn std::error::Error + 'static) = &*failure;
    let mut context = Vec::new();
    for cause in std::iter::successors(Some(first), |error| error.source()) {
        if let Some(ours) = cause.downcast_ref::<Error>() {
            return context.iter().rfold(ours.clone(), Error::within).with_source(failure);
        }
        context.push(cause.to_string());
    }
    let text = context.join(": ");
    Error::new(Error::kind_in(&text).unwrap_or(ErrorKind::Replica), text).with_source(failure)
}
