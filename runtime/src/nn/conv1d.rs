//! Convolution along one axis.

use std::marker::PhantomData;

use super::conv::parameters;
use super::init::length;
use crate::{AnyDevice, Const, Device, Dim, Dyn, Float, Parameter, StaticDim, Tensor};
use crate::{Parameters, Replicate, ToDevice};

/// A convolution of signals from `I` channels to `O`.
pub type Conv1d<const I: usize, const O: usize, D = AnyDevice, T = f32> =
    Conv1dOf<Const<I>, Const<O>, D, T>;

/// A [`Conv1d`] from the axis `I` to the axis `O`.
///
/// ```
/// use typetorch::nn::{Conv1d, Conv1dConfig};
/// use typetorch::prelude::*;
///
/// let conv: Conv1d<80, 16, Cpu> = Conv1d::new(Conv1dConfig::kernel(3).stride(2).padding(1), Cpu);
/// assert_eq!(conv.forward(&Tensor::<S3<2, 80, 10>, f32, _>::zeros(Cpu)).shape(), [2, 16, 5]);
/// ```
#[derive(Debug, ToDevice, Replicate, Parameters)]
pub struct Conv1dOf<I: Dim, O: Dim, D: Device = AnyDevice, T: Float = f32> {
    /// `[O, I / groups, kernel]`.
    pub weight: Parameter<(O, Dyn, Dyn), T, D>,
    /// Added to each output channel.
    pub bias: Option<Parameter<(O,), T, D>>,
    config: Conv1dConfig,
    inputs: PhantomData<fn(&I)>,
}

/// The geometry of a [`Conv1d`], as in a [`Conv2dConfig`](super::Conv2dConfig).
#[derive(Clone, Copy, Debug, PartialEq, Eq, ToDevice, Replicate, Parameters)]
pub struct Conv1dConfig {
    kernel: usize,
    stride: usize,
    padding: usize,
    dilation: usize,
    groups: usize,
    bias: bool,
}

macro_rules! setters {
    ($($name:ident)*) => {$(
        #[doc = concat!("With this `", stringify!($name), "`.")]
        #[must_use]
        pub const fn $name(self, $name: usize) -> Self {
            Self { $name, ..self }
        }
    )*};
}

impl Conv1dConfig {
    /// A window with PyTorch's defaults: stride 1, no padding, one group and a bias.
    pub const fn kernel(kernel: usize) -> Self {
        Self { kernel, stride: 1, padding: 0, dilation: 1, groups: 1, bias: true }
    }

    setters!(stride padding dilation groups);

    /// With no bias.
    #[must_use]
    pub const fn without_bias(self) -> Self {
        Self { bias: false, ..self }
    }
}

impl<I: StaticDim, O: StaticDim, D: Device, T: Float> Conv1dOf<I, O, D, T> {
    /// A layer with this geometry.
    ///
    /// # Panics
    /// If the groups do not divide the channels, or the kernel size, stride or dilation is 0.
    #[track_caller]
    pub fn new(config: Conv1dConfig, device: D) -> Self {
        Self::new_sized(length::<I>(), length::<O>(), config, device)
    }
}

impl<I: Dim, O: Dim, D: Device, T: Float> Conv1dOf<I, O, D, T> {
    /// As [`new`](Self::new), given the numbers of channels.
    #[track_caller]
    pub fn new_sized(inputs: usize, outputs: usize, config: Conv1dConfig, device: D) -> Self {
        let Conv1dConfig { kernel, stride, dilation, groups, bias, .. } = config;
        let geometry = [[kernel], [stride], [dilation]];
        let (weight, bias) =
            parameters::<I, _, _, _, _, 1>([inputs, outputs, groups], geometry, bias, device);
        Self { weight, bias, config, inputs: PhantomData }
    }

    /// Convolves a batch of signals.
    #[track_caller]
    pub fn forward<B: Dim, L: Dim>(
        &self,
        x: &Tensor<(B, I, L), T, D>,
    ) -> Tensor<(B, O, Dyn), T, D> {
        let Conv1dConfig { stride, padding, dilation, groups, .. } = self.config;
        x.conv1d(&self.weight, self.bias.as_deref(), [stride, padding, dilation, groups])
    }
}
