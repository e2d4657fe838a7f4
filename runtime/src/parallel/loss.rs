//! What a training closure returns.

use crate::device::Device;
use crate::dtype::Float;
use crate::optim::LossScaler;
use crate::tensor::Tensor;

/// One replica's loss, and how it was reduced. That decides how the replicas' gradients are
/// weighted, so that their total is the gradient of the whole batch.
///
/// ```
/// use typetorch::prelude::*;
///
/// let errors = Tensor::<S1<4>, f32, _>::randn(Cpu).square();
/// let loss = Loss::mean(errors.mean(), errors.numel());
/// ```
///
/// # Errors
/// A step in which some losses are sums and some are means is an error.
#[must_use]
pub struct Loss {
    pub(super) tensor: tch::Tensor,
    /// `None` for a sum.
    pub(super) items: Option<usize>,
    /// What its backward pass is scaled by, if a scaler has a say.
    pub(super) scale: Option<f64>,
}

impl Loss {
    /// A mean over `items` things: the shard's rows, or for a masked loss the targets that count.
    pub fn mean<T: Float, D: Device>(loss: Tensor<(), T, D>, items: usize) -> Self {
        Self { tensor: loss.into_tch(), items: Some(items), scale: None }
    }

    /// A sum over the shard's rows.
    pub fn sum<T: Float, D: Device>(loss: Tensor<(), T, D>) -> Self {
        Self { tensor: loss.into_tch(), items: None, scale: None }
    }

    /// Has the backward pass run at the scale of `scaler`. The loss and the gradients that come out are not
    /// scaled. Call `DataParallel::backward`, and then [`LossScaler::step`] or [`LossScaler::update`].
    pub fn scaled(self, scaler: &LossScaler) -> Self {
        Self { scale: scaler.is_enabled().then(|| scaler.scale()), ..self }
    }
}
