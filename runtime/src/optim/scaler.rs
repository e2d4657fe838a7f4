//! Keeps `f16` gradients from rounding to 0.

use tch::Kind;

use super::Optimizer;
use crate::error::{Error, ErrorKind, Result};
use crate::parameters::Gradients;
use crate::sys::autograd::{self, recording};
use crate::sys::{inspect::inspect, node, number};
use crate::transfer::not_finite;
use crate::tree::table;
use crate::{Device, Float, Parameters, Replicate, Tensor, ToDevice};

/// A scale beyond these shows that scaling is not the trouble.
const LEAST: f64 = 1.0 / 65536.0;
const MOST: f64 = (1_u64 << 40) as f64;

/// Runs the backward pass of an `f16` model at a larger scale, and skips a step that overflows.
///
/// The scale follows PyTorch's `GradScaler`: it starts at 65,536, halves at an overflow, and doubles after
/// 2,000 steps without one. Unlike there, the gradients that a program sees are never scaled, so it can
/// read, add to and clip them at any time. It saves and loads with a run.
///
/// ```
/// use typetorch::optim::{AdamW, LossScaler};
/// use typetorch::{nn::Linear, prelude::*};
///
/// let mut model = Linear::<4, 2, Cpu>::new(Cpu);
/// let (mut optimizer, mut scaler) = (AdamW::new(&model, 1e-3)?, LossScaler::new());
/// let x = Tensor::<S2<8, 4>, f16, _>::randn(Cpu);
///
/// model.clear_gradients();
/// scaler.backward(&model.cast::<f16>()?.forward(&x).cast::<f32>().square().mean())?;
/// if scaler.update(&mut model)? {
///     model.clip_gradient_norm(1.0)?;
///     optimizer.step(&mut model)?;
/// }
/// # Ok::<(), typetorch::Error>(())
/// ```
///
/// # Errors
/// A weight that trains in `f16`, whose gradient would round to 0 again, and gradients that are not
/// finite at any scale.
#[derive(Clone, Debug, ToDevice, Replicate, Parameters)]
#[doc(alias("GradScaler"))]
pub struct LossScaler {
    #[typetorch(stored)]
    scale: f64,
    /// The steps since the scale last changed.
    #[typetorch(stored)]
    good_steps: u64,
    growth_interval: u64,
    enabled: bool,
}

impl Default for LossScaler {
    fn default() -> Self {
        Self::new()
    }
}

impl LossScaler {
    /// A scaler with PyTorch's settings.
    pub fn new() -> Self {
        Self { scale: 65536.0, good_steps: 0, growth_interval: 2000, enabled: true }
    }

    /// One that is not `enabled` scales nothing and skips nothing, so that one loop serves every dtype.
    #[must_use]
    pub fn enabled(self, enabled: bool) -> Self {
        Self { enabled, ..self }
    }

    /// Starts from the scale `2^exponent`.
    #[must_use]
    pub fn initial_exponent(self, exponent: i8) -> Self {
        Self { scale: f64::from(exponent).exp2().clamp(LEAST, MOST), ..self }
    }

    /// Doubles the scale after this many `steps` without an overflow.
    #[must_use]
    pub fn growth_interval(self, steps: u64) -> Self {
        Self { growth_interval: steps, ..self }
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.enabled
    }

    /// What the next backward pass is scaled by.
    #[doc(alias("get_scale"))]
    pub fn scale(&self) -> f64 {
        if self.enabled { self.scale } else { 1.0 }
    }

    /// As `loss.backward()`. On replicas, return [`Loss::scaled`](crate::Loss::scaled) instead.
    pub fn backward<T: Float, D: Device>(&self, loss: &Tensor<(), T, D>) -> Result<()> {
        if !self.enabled || !loss.requires_grad() {
            return loss.try_backward();
        }
        let leaves = node::leaves(loss.as_tch())?;
        leaves.iter().try_for_each(expect_room)?;
        // The scale is a power of two, so a gradient that is there already comes back as it was.
        let rescale = |factor: f64| {
            let mut gradients = Vec::new();
            for leaf in &leaves {
                gradients.extend(autograd::gradient(leaf, &inspect(leaf)?)?.map(|own| (leaf, own)));
            }
            autograd::scale_gradients(&gradients, factor)
        };
        let scaled = recording(true, || number::mul(loss.as_tch(), self.scale.into()))?;
        rescale(self.scale)?;
        let passed = scaled.f_backward();
        rescale(self.scale.recip()).and(Ok(passed?))
    }

    /// Adjusts the scale, and says whether to step. If a gradient has overflowed, it clears them all. Call
    /// it once for each step. It waits once for each device, and every rank gets the same answer.
    pub fn update<M: Parameters + ?Sized>(&mut self, model: &mut M) -> Result<bool> {
        if !self.enabled {
            return Ok(true);
        }
        let rows = table(model)?;
        let gradients = Gradients::of(rows.iter().filter(|row| row.tie.is_none()))?;
        let Some(count) =
            gradients.measure("`LossScaler::update`", |some| Ok(not_finite(some)?.len() as f64))?
        else {
            let message = "no parameter has a gradient to check: call `backward` first";
            return Err(Error::new(ErrorKind::Invalid, message));
        };
        if count == 0.0 {
            self.good_steps += 1;
            if self.good_steps >= self.growth_interval {
                (self.scale, self.good_steps) = (MOST.min(self.scale * 2.0), 0);
            }
            return Ok(true);
        }
        if self.scale <= LEAST {
            let message = "its gradient is not finite at any scale, so the forward pass overflows: \
                           compute in bf16 or f32";
            let own =
                not_finite(&Vec::from_iter(gradients.all.iter().map(|(_, gradient)| gradient)))?;
            let path = own.first().map_or("", |&first| &gradients.all[first].0.path);
            return Err(Error::new(ErrorKind::NonFinite, message).at(path));
        }
        (self.scale, self.good_steps) = (self.scale / 2.0, 0);
        rows.iter().try_for_each(|row| autograd::clear_gradient(&row.tensor)).map(|()| false)
    }

    /// [`update`](Self::update), and then the optimizer's step unless that says to skip it.
    pub fn step<M: Parameters + ?Sized>(
        &mut self,
        optimizer: &mut impl Optimizer,
        model: &mut M,
    ) -> Result<bool> {
        if self.update(model)? { optimizer.step(model).map(|()| true) } else { Ok(false) }
    }
}

/// Fails for a leaf whose gradient could not hold what scaling has saved.
pub(crate) fn expect_room(leaf: &tch::Tensor) -> Result<()> {
    if leaf.f_kind()? != Kind::Half {
        return Ok(());
    }
    let message = "a scaled loss cannot train a weight in f16, whose gradient would round to 0 again: \
                   keep the weights in f32, and compute on `cast::<f16>()`";
    Err(Error::new(ErrorKind::DType, message))
}
