//! Convolution over images.

use std::marker::PhantomData;

use super::init::{by_fan_in, length};
use crate::{AnyDevice, Const, Device, Dim, Dyn, Float, Parameter, Shape, StaticDim, Tensor};
use crate::{Parameters, Replicate, ToDevice};

/// A convolution of images from `I` channels to `O`.
pub type Conv2d<const I: usize, const O: usize, D = AnyDevice, T = f32> =
    Conv2dOf<Const<I>, Const<O>, D, T>;

/// A [`Conv2d`] from the axis `I` to the axis `O`.
///
/// ```
/// use typetorch::nn::{Conv2d, Conv2dConfig};
/// use typetorch::prelude::*;
///
/// let stem = Conv2dConfig::kernel(7).stride(2).padding(3).without_bias();
/// let conv: Conv2d<3, 64, Cpu> = Conv2d::new(stem, Cpu);
/// let images: Tensor<S4<2, 3, 32, 32>, f32, Cpu> = Tensor::zeros(Cpu);
/// assert_eq!(conv.forward(&images).shape(), [2, 64, 16, 16]);
/// ```
#[derive(Debug, ToDevice, Replicate, Parameters)]
pub struct Conv2dOf<I: Dim, O: Dim, D: Device = AnyDevice, T: Float = f32> {
    /// `[O, I / groups, kernel height, kernel width]`.
    pub weight: Parameter<(O, Dyn, Dyn, Dyn), T, D>,
    /// Added to each output channel.
    pub bias: Option<Parameter<(O,), T, D>>,
    config: Conv2dConfig,
    inputs: PhantomData<fn(&I)>,
}

/// The geometry of a [`Conv2d`]. Each pair is a height and a width; the methods set both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ToDevice, Replicate, Parameters)]
pub struct Conv2dConfig {
    /// The size of the window.
    pub kernel: [usize; 2],
    /// How far the window moves.
    pub stride: [usize; 2],
    /// The zeros added on each side.
    pub padding: [usize; 2],
    /// The distance between the window's elements.
    pub dilation: [usize; 2],
    /// Into how many independent blocks the channels are cut.
    pub groups: usize,
    /// Whether the layer has a bias.
    pub bias: bool,
}

impl Conv2dConfig {
    /// A square window with PyTorch's defaults: stride 1, no padding, one group and a bias.
    pub const fn kernel(size: usize) -> Self {
        let kernel = [size; 2];
        Self { kernel, stride: [1; 2], padding: [0; 2], dilation: [1; 2], groups: 1, bias: true }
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

    /// With this dilation.
    #[must_use]
    pub const fn dilation(self, dilation: usize) -> Self {
        Self { dilation: [dilation; 2], ..self }
    }

    /// With this many groups.
    #[must_use]
    pub const fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// With no bias, as before a batch norm.
    #[must_use]
    pub const fn without_bias(self) -> Self {
        Self { bias: false, ..self }
    }
}

/// The weight and the bias of a convolution over `N` axes.
#[track_caller]
#[allow(clippy::type_complexity)]
pub(super) fn parameters<I: Dim, O: Dim, S: Shape, T: Float, D: Device, const N: usize>(
    [inputs, outputs, groups]: [usize; 3],
    geometry @ [kernel, stride, dilation]: [[usize; N]; 3],
    bias: bool,
    device: D,
) -> (Parameter<S, T, D>, Option<Parameter<(O,), T, D>>) {
    let typed = I::SPEC.size.unwrap_or(inputs);
    assert!(inputs == typed, "expected {typed} input channels, found {inputs}");
    assert!(
        !geometry.as_flattened().contains(&0),
        "expected a positive kernel size, stride and dilation, found {kernel:?}, {stride:?} and {dilation:?}"
    );
    assert!(
        groups > 0 && inputs.is_multiple_of(groups) && outputs.is_multiple_of(groups),
        "{groups} groups do not divide both {inputs} input and {outputs} output channels"
    );
    let sizes = [&[outputs, inputs / groups], &kernel[..]].concat();
    let fan_in = sizes[1..].iter().copied().fold(1, usize::saturating_mul);
    (by_fan_in(&sizes, fan_in, device), bias.then(|| by_fan_in(&[outputs], fan_in, device)))
}

impl<I: StaticDim, O: StaticDim, D: Device, T: Float> Conv2dOf<I, O, D, T> {
    /// A layer with this geometry.
    ///
    /// # Panics
    /// If the groups do not divide the channels, or a kernel size, stride or dilation is 0.
    #[track_caller]
    pub fn new(config: Conv2dConfig, device: D) -> Self {
        Self::new_sized(length::<I>(), length::<O>(), config, device)
    }
}

impl<I: Dim, O: Dim, D: Device, T: Float> Conv2dOf<I, O, D, T> {
    /// As [`new`](Self::new), given the numbers of channels.
    #[track_caller]
    pub fn new_sized(inputs: usize, outputs: usize, config: Conv2dConfig, device: D) -> Self {
        let Conv2dConfig { kernel, stride, dilation, groups, bias, .. } = config;
        let (weight, bias) = parameters::<I, _, _, _, _, 2>(
            [inputs, outputs, groups],
            [kernel, stride, dilation],
            bias,
            device,
        );
        Self { weight, bias, config, inputs: PhantomData }
    }

    /// The geometry that the layer was made with.
    pub fn config(&self) -> Conv2dConfig {
        self.config
    }

    /// Convolves a batch of images.
    #[track_caller]
    pub fn forward<B: Dim, H: Dim, W: Dim>(
        &self,
        x: &Tensor<(B, I, H, W), T, D>,
    ) -> Tensor<(B, O, Dyn, Dyn), T, D> {
        let Conv2dConfig { stride, padding, dilation, groups, .. } = self.config;
        x.conv2d(&self.weight, self.bias.as_deref(), [stride, padding, dilation], groups)
    }
}
