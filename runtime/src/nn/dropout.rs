//! Dropout.

use crate::{Device, Float, Mode, Parameters, Replicate, Shape, Tensor, ToDevice};

/// In training, zeroes elements at random and scales up the rest. In evaluation it does nothing.
///
/// ```
/// use typetorch::{nn::Dropout, prelude::*};
///
/// let mut dropout = Dropout::new(0.5);
/// dropout.eval();
/// assert_eq!(dropout.forward(&Tensor::<S1<4>, f32, _>::ones(Cpu)).sum().item(), 4.0);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, ToDevice, Replicate, Parameters)]
pub struct Dropout {
    /// The probability that an element is zeroed.
    pub p: f64,
    /// Follows the model's `train()` and `eval()`.
    pub mode: Mode,
}

impl Dropout {
    /// A layer in training mode.
    ///
    /// # Panics
    /// If `p` is not from 0 to 1.
    #[track_caller]
    pub fn new(p: f64) -> Self {
        assert!((0.0..=1.0).contains(&p), "expected a dropout probability from 0 to 1, found {p}");
        Self { p, mode: Mode::Train }
    }

    /// Draws a new mask and applies it.
    #[track_caller]
    pub fn forward<S: Shape, T: Float, D: Device>(&self, x: &Tensor<S, T, D>) -> Tensor<S, T, D> {
        x.dropout(self.p, self.mode.is_training())
    }
}
