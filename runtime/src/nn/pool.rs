//! Pooling over images.

use crate::{Const, Device, Dim, Dyn, Float, Parameters, Replicate, Tensor, ToDevice};

/// The largest element of each window. Each pair is a height and a width.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ToDevice, Replicate, Parameters)]
pub struct MaxPool2d {
    /// The size of the window.
    pub kernel: [usize; 2],
    /// How far the window moves.
    pub stride: [usize; 2],
    /// How far the window may reach past each side.
    pub padding: [usize; 2],
}

impl MaxPool2d {
    /// Square windows that do not overlap.
    pub const fn new(kernel: usize) -> Self {
        Self { kernel: [kernel; 2], stride: [kernel; 2], padding: [0; 2] }
    }

    /// With this stride.
    #[must_use]
    pub const fn stride(self, stride: usize) -> Self {
        Self { stride: [stride; 2], ..self }
    }

    /// With this padding.
    #[must_use]
    pub const fn padding(self, padding: usize) -> Self {
        Self { padding: [padding; 2], ..self }
    }

    /// Pools a batch of images.
    #[track_caller]
    pub fn forward<B: Dim, C: Dim, H: Dim, W: Dim, T: Float, D: Device>(
        &self,
        x: &Tensor<(B, C, H, W), T, D>,
    ) -> Tensor<(B, C, Dyn, Dyn), T, D> {
        x.max_pool2d([self.kernel, self.stride, self.padding])
    }
}

/// Averages an image of any size down to `H` by `W`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ToDevice, Replicate, Parameters)]
pub struct AdaptiveAvgPool2d<const H: usize = 1, const W: usize = H>;

impl<const H: usize, const W: usize> AdaptiveAvgPool2d<H, W> {
    /// Pools a batch of images.
    #[track_caller]
    pub fn forward<B: Dim, C: Dim, Y: Dim, X: Dim, T: Float, D: Device>(
        &self,
        x: &Tensor<(B, C, Y, X), T, D>,
    ) -> Tensor<(B, C, Const<H>, Const<W>), T, D> {
        x.adaptive_avg_pool2d()
    }
}
