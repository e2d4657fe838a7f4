//! The fully connected layer.

use super::init::{by_fan_in, length};
use crate::{AnyDevice, Const, Device, Dim, Float, LastAxis, Parameter, StaticDim, Tensor};
use crate::{Parameters, Replicate, ToDevice};

/// A fully connected layer from `I` features to `O`.
pub type Linear<const I: usize, const O: usize, D = AnyDevice, T = f32> =
    LinearOf<Const<I>, Const<O>, D, T>;

/// A [`Linear`] layer from the axis `I` to the axis `O`.
///
/// ```
/// use typetorch::nn::{Embedding, Linear};
/// use typetorch::prelude::*;
///
/// let tokens: Embedding<100, 8, Cpu> = Embedding::new(Cpu);
/// let head: Linear<8, 100, Cpu> = Linear { weight: tokens.weight.tied(), bias: None };
/// assert_eq!((tokens, head).parameter_count(), 800);
/// ```
#[derive(Debug, ToDevice, Replicate, Parameters)]
pub struct LinearOf<I: Dim, O: Dim, D: Device = AnyDevice, T: Float = f32> {
    /// One row for each output.
    pub weight: Parameter<(O, I), T, D>,
    /// Added to the product.
    pub bias: Option<Parameter<(O,), T, D>>,
}

impl<I: StaticDim, O: StaticDim, D: Device, T: Float> LinearOf<I, O, D, T> {
    /// A layer with a bias.
    #[track_caller]
    pub fn new(device: D) -> Self {
        Self::new_sized(length::<I>(), length::<O>(), device)
    }

    /// A layer without a bias.
    #[track_caller]
    pub fn without_bias(device: D) -> Self {
        Self::without_bias_sized(length::<I>(), length::<O>(), device)
    }
}

impl<I: Dim, O: Dim, D: Device, T: Float> LinearOf<I, O, D, T> {
    /// A layer with a bias, given the lengths of its axes.
    #[track_caller]
    pub fn new_sized(inputs: usize, outputs: usize, device: D) -> Self {
        let Self { weight, .. } = Self::without_bias_sized(inputs, outputs, device);
        Self { weight, bias: Some(by_fan_in(&[outputs], inputs, device)) }
    }

    /// A layer without a bias, given the lengths of its axes.
    #[track_caller]
    pub fn without_bias_sized(inputs: usize, outputs: usize, device: D) -> Self {
        Self { weight: by_fan_in(&[outputs, inputs], inputs, device), bias: None }
    }

    /// Maps the last axis of `x`.
    #[track_caller]
    pub fn forward<S: LastAxis<I>>(&self, x: &Tensor<S, T, D>) -> Tensor<S::WithLast<O>, T, D> {
        x.linear(&self.weight, self.bias.as_deref())
    }
}
