//! Batch normalisation.

use super::LayerNormOf;
use super::init::length;
use crate::{AnyDevice, Const, Device, Dim, Float, Mode, Parameter, StaticDim, Tensor};
use crate::{Parameters, Replicate, ToDevice};

/// Normalises each of `C` channels over a batch of images, then scales and shifts it.
pub type BatchNorm2d<const C: usize, D = AnyDevice, T = f32> = BatchNorm2dOf<Const<C>, D, T>;

/// A [`BatchNorm2d`] whose channels are the axis `C`.
///
/// ```
/// use typetorch::{nn::BatchNorm2d, prelude::*};
///
/// let norm = BatchNorm2d::<3, Cpu>::new(Cpu);
/// let _ = norm.forward(&Tensor::<S4<8, 3, 4, 4>, f32, _>::randn(Cpu));
/// assert_eq!(norm.num_batches_tracked.item(), 1);
/// ```
#[derive(Debug, ToDevice, Replicate, Parameters)]
pub struct BatchNorm2dOf<C: Dim, D: Device = AnyDevice, T: Float = f32> {
    /// The scale, which starts as ones.
    pub weight: Parameter<(C,), T, D>,
    /// The shift, which starts as zeros.
    pub bias: Parameter<(C,), T, D>,
    /// The moving average of the batches' means.
    pub running_mean: Tensor<(C,), T, D>,
    /// The moving average of the batches' unbiased variances.
    pub running_var: Tensor<(C,), T, D>,
    /// How many batches the averages have seen.
    pub num_batches_tracked: Tensor<(), i64, D>,
    /// Added to the variance. It starts as `1e-5`.
    pub eps: f64,
    /// The share of a new batch in the averages. It starts as `0.1`.
    pub momentum: f64,
    /// Follows the model's `train()` and `eval()`.
    pub mode: Mode,
}

impl<C: StaticDim, D: Device, T: Float> BatchNorm2dOf<C, D, T> {
    /// A layer in training mode that has seen no batch.
    #[track_caller]
    pub fn new(device: D) -> Self {
        Self::new_sized(length::<C>(), device)
    }
}

impl<C: Dim, D: Device, T: Float> BatchNorm2dOf<C, D, T> {
    /// As [`new`](Self::new), given the number of channels.
    #[track_caller]
    pub fn new_sized(channels: usize, device: D) -> Self {
        let LayerNormOf { weight, bias, eps } = LayerNormOf::new_sized(channels, device);
        Self {
            weight,
            bias,
            running_mean: Tensor::zeros_sized([channels], device),
            running_var: Tensor::ones_sized([channels], device),
            num_batches_tracked: Tensor::zeros(device),
            eps,
            momentum: 0.1,
            mode: Mode::Train,
        }
    }

    /// In training, uses the batch's own statistics and adds them to the running ones in place.
    /// In evaluation, uses the running ones.
    #[track_caller]
    pub fn forward<B: Dim, H: Dim, W: Dim>(
        &self,
        x: &Tensor<(B, C, H, W), T, D>,
    ) -> Tensor<(B, C, H, W), T, D> {
        self.normalise(x)
    }

    #[track_caller]
    fn normalise<B: Dim, H: Dim, W: Dim, U: Float>(
        &self,
        x: &Tensor<(B, C, H, W), U, D>,
    ) -> Tensor<(B, C, H, W), U, D> {
        let update = self.mode.is_training().then_some((self.momentum, &self.num_batches_tracked));
        let running = [&self.running_mean, &self.running_var];
        x.batch_norm([&self.weight, &self.bias], running, update, self.eps)
    }
}

impl<C: Dim, D: Device> BatchNorm2dOf<C, D, f32> {
    /// As [`forward`](Self::forward), for 16-bit inputs to a layer that stays in `f32`.
    #[track_caller]
    pub fn forward_mixed<B: Dim, H: Dim, W: Dim, U: Float>(
        &self,
        x: &Tensor<(B, C, H, W), U, D>,
    ) -> Tensor<(B, C, H, W), U, D> {
        self.normalise(x)
    }
}
