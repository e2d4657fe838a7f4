//! Norms that treat each row of a batch by itself.

use super::init::length;
use crate::shape::{locate::AxisAt, same::SameDim};
use crate::{AnyDevice, Const, Device, Dim, Float, LastAxis, Parameter, StaticDim, Tensor};
use crate::{Parameters, Replicate, ToDevice};

/// PyTorch's default for all but RMS normalisation.
const EPS: f64 = 1e-5;

/// Normalises a last axis of length `W` to mean 0 and variance 1, then scales and shifts it.
pub type LayerNorm<const W: usize, D = AnyDevice, T = f32> = LayerNormOf<Const<W>, D, T>;

/// A [`LayerNorm`] over the axis `W`.
///
/// ```
/// use typetorch::{nn::LayerNorm, prelude::*};
///
/// let norm = LayerNorm::<2, Cpu>::new(Cpu);
/// assert!(norm.forward(&Tensor::from_array([1.0, 3.0], Cpu)).sum().item().abs() < 1e-6);
/// ```
#[derive(Debug, ToDevice, Replicate, Parameters)]
pub struct LayerNormOf<W: Dim, D: Device = AnyDevice, T: Float = f32> {
    /// The scale, which starts as ones.
    pub weight: Parameter<(W,), T, D>,
    /// The shift, which starts as zeros.
    pub bias: Parameter<(W,), T, D>,
    /// Added to the variance. It starts as `1e-5`.
    pub eps: f64,
}

impl<W: StaticDim, D: Device, T: Float> LayerNormOf<W, D, T> {
    /// A layer that only normalises until it is trained.
    #[track_caller]
    pub fn new(device: D) -> Self {
        Self::new_sized(length::<W>(), device)
    }
}

impl<W: Dim, D: Device, T: Float> LayerNormOf<W, D, T> {
    /// As [`new`](Self::new), given the length of the axis.
    #[track_caller]
    pub fn new_sized(width: usize, device: D) -> Self {
        Self {
            weight: Parameter::new(Tensor::ones_sized([width], device)),
            bias: Parameter::new(Tensor::zeros_sized([width], device)),
            eps: EPS,
        }
    }

    /// Normalises the last axis of `x`.
    #[track_caller]
    pub fn forward<S: LastAxis<W>>(&self, x: &Tensor<S, T, D>) -> Tensor<S, T, D> {
        x.layer_norm(&self.weight, &self.bias, self.eps)
    }
}

impl<W: Dim, D: Device> LayerNormOf<W, D, f32> {
    /// As [`forward`](Self::forward), for inputs of any float dtype to a layer that stays in `f32`.
    #[track_caller]
    pub fn forward_mixed<S: LastAxis<W>, U: Float>(&self, x: &Tensor<S, U, D>) -> Tensor<S, U, D> {
        x.layer_norm_by([&self.weight.handle, &self.bias.handle], self.eps)
    }
}

/// Divides a last axis of length `W` by its root mean square, then scales it.
#[doc(alias("RMSNorm"))]
pub type RmsNorm<const W: usize, D = AnyDevice, T = f32> = RmsNormOf<Const<W>, D, T>;

/// An [`RmsNorm`] over the axis `W`.
///
/// ```
/// use typetorch::{nn::RmsNorm, prelude::*};
///
/// let norm = RmsNorm::<2, Cpu> { eps: 1e-5, ..RmsNorm::new(Cpu) };
/// let half: Tensor<S1<2>, bf16, Cpu> = norm.forward_mixed(&Tensor::full(3.0, Cpu));
/// assert_eq!(half.cast::<f32>().to_array(), [1.0; 2]);
/// ```
#[derive(Debug, ToDevice, Replicate, Parameters)]
pub struct RmsNormOf<W: Dim, D: Device = AnyDevice, T: Float = f32> {
    /// The scale, which starts as ones.
    pub weight: Parameter<(W,), T, D>,
    /// Added to the mean square. It starts as the epsilon of `f32`, or of `f64` for such weights.
    pub eps: f64,
}

impl<W: StaticDim, D: Device, T: Float> RmsNormOf<W, D, T> {
    /// A layer that only normalises until it is trained.
    #[track_caller]
    pub fn new(device: D) -> Self {
        Self::new_sized(length::<W>(), device)
    }
}

impl<W: Dim, D: Device, T: Float> RmsNormOf<W, D, T> {
    /// As [`new`](Self::new), given the length of the axis.
    #[track_caller]
    pub fn new_sized(width: usize, device: D) -> Self {
        let eps =
            if T::KIND == Some(tch::Kind::Double) { f64::EPSILON } else { f32::EPSILON.into() };
        Self { weight: Parameter::new(Tensor::ones_sized([width], device)), eps }
    }

    /// Normalises the last axis of `x`.
    #[track_caller]
    pub fn forward<S: LastAxis<W>>(&self, x: &Tensor<S, T, D>) -> Tensor<S, T, D> {
        x.rms_norm(&self.weight, self.eps)
    }
}

impl<W: Dim, D: Device> RmsNormOf<W, D, f32> {
    /// As [`forward`](Self::forward), for inputs of any float dtype to a layer that stays in `f32`.
    #[track_caller]
    pub fn forward_mixed<S: LastAxis<W>, U: Float>(&self, x: &Tensor<S, U, D>) -> Tensor<S, U, D> {
        x.rms_norm_by(&self.weight.handle, self.eps)
    }
}

/// Normalises groups of `C` channels to mean 0 and variance 1, then scales and shifts each channel.
pub type GroupNorm<const C: usize, D = AnyDevice, T = f32> = GroupNormOf<Const<C>, D, T>;

/// A [`GroupNorm`] whose channels are the axis `C`.
///
/// ```
/// use typetorch::{nn::GroupNorm, prelude::*};
///
/// let norm = GroupNorm::<6, Cpu>::new(3, Cpu);
/// assert_eq!(norm.forward(&Tensor::<S4<2, 6, 4, 4>, f32, _>::randn(Cpu)).shape(), [2, 6, 4, 4]);
/// ```
#[derive(Debug, ToDevice, Replicate, Parameters)]
pub struct GroupNormOf<C: Dim, D: Device = AnyDevice, T: Float = f32> {
    /// The scale, which starts as ones.
    pub weight: Parameter<(C,), T, D>,
    /// The shift, which starts as zeros.
    pub bias: Parameter<(C,), T, D>,
    /// Into how many runs the channels are cut.
    pub groups: usize,
    /// Added to the variance. It starts as `1e-5`.
    pub eps: f64,
}

impl<C: StaticDim, D: Device, T: Float> GroupNormOf<C, D, T> {
    /// A layer that only normalises until it is trained.
    ///
    /// # Panics
    /// If `groups` does not divide the channels.
    #[track_caller]
    pub fn new(groups: usize, device: D) -> Self {
        Self::new_sized(groups, length::<C>(), device)
    }
}

impl<C: Dim, D: Device, T: Float> GroupNormOf<C, D, T> {
    /// As [`new`](Self::new), given the number of channels.
    #[track_caller]
    pub fn new_sized(groups: usize, channels: usize, device: D) -> Self {
        let divides = groups > 0 && channels.is_multiple_of(groups);
        assert!(divides, "{groups} groups do not divide {channels} channels");
        let LayerNormOf { weight, bias, eps } = LayerNormOf::new_sized(channels, device);
        Self { weight, bias, groups, eps }
    }

    /// Normalises `x`, whose second axis is the channels.
    #[track_caller]
    pub fn forward<S: AxisAt<1, Dim: SameDim<C>>>(&self, x: &Tensor<S, T, D>) -> Tensor<S, T, D> {
        x.group_norm(self.groups, [&self.weight.handle, &self.bias.handle], self.eps)
    }
}

impl<C: Dim, D: Device> GroupNormOf<C, D, f32> {
    /// As [`forward`](Self::forward), for inputs of any float dtype to a layer that stays in `f32`.
    #[track_caller]
    pub fn forward_mixed<S: AxisAt<1, Dim: SameDim<C>>, U: Float>(
        &self,
        x: &Tensor<S, U, D>,
    ) -> Tensor<S, U, D> {
        x.group_norm(self.groups, [&self.weight.handle, &self.bias.handle], self.eps)
    }
}
