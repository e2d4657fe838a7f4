//! The functions behind embeddings, norms and dropout.

use tch::Kind;

use super::call::{OrPanic, Raw, apply};
use super::index::Bounds;
use super::{Handle, Tensor};
use crate::device::Device;
use crate::device::same::SameDevice;
use crate::dtype::promote::SameDType;
use crate::dtype::{DType, Float};
use crate::error::Result;
use crate::shape::length::saturate;
use crate::shape::locate::Has;
use crate::shape::{Dim, LastAxis, Shape};
use crate::sys::number;

impl<N: Dim, W: Dim, T: DType, D: Device> Tensor<(N, W), T, D> {
    /// The rows of this table that `indices` point to, as a new last axis.
    #[track_caller]
    pub fn embedding<S: Shape, I: SameDType<i64>, E: Device>(
        &self,
        indices: &Tensor<S, I, E>,
    ) -> Tensor<S::Append<W>, T, D::Out>
    where
        D: SameDevice<E>,
    {
        embedding(&self.handle, &indices.handle, None, Bounds::OnFailure).or_panic()
    }

    /// As [`embedding`](Self::embedding), with an error for an index out of range.
    #[allow(clippy::type_complexity)]
    pub fn try_embedding<S: Shape, I: SameDType<i64>, E: Device>(
        &self,
        indices: &Tensor<S, I, E>,
    ) -> Result<Tensor<S::Append<W>, T, D::Out>>
    where
        D: SameDevice<E>,
    {
        embedding(&self.handle, &indices.handle, None, Bounds::First)
    }

    /// As [`embedding`](Self::embedding), where the row `padding` gets no gradient.
    #[track_caller]
    pub(crate) fn padded_embedding<S: Shape>(
        &self,
        indices: &Tensor<S, i64, D>,
        padding: usize,
    ) -> Tensor<S::Append<W>, T, D> {
        embedding(&self.handle, &indices.handle, Some(padding), Bounds::OnFailure).or_panic()
    }
}

/// A norm may keep `f32` weights under inputs of another dtype. Then it works in the wider of the two,
/// and its result has the inputs' dtype.
impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// Normalises the last axis to mean 0 and variance 1, then scales and shifts it.
    #[track_caller]
    pub fn layer_norm<W: Dim>(
        &self,
        weight: &Tensor<(W,), T, D>,
        bias: &Tensor<(W,), T, D>,
        epsilon: f64,
    ) -> Self
    where
        S: LastAxis<W>,
        T: Float,
    {
        self.layer_norm_by([&weight.handle, &bias.handle], epsilon)
    }

    #[track_caller]
    pub(crate) fn layer_norm_by(&self, [weight, bias]: [&Handle; 2], epsilon: f64) -> Self {
        norm("layer_norm", [&self.handle, weight, bias], |[x, weight, bias]| {
            x.f_layer_norm(weight.size1()?, Some(weight), Some(bias), epsilon, true)
        })
        .or_panic()
    }

    /// Divides the last axis by its root mean square, then scales it. Half-precision elements are
    /// squared in `f32`, so they do not overflow.
    #[track_caller]
    pub fn rms_norm<W: Dim>(&self, weight: &Tensor<(W,), T, D>, epsilon: f64) -> Self
    where
        S: LastAxis<W>,
        T: Float,
    {
        self.rms_norm_by(&weight.handle, epsilon)
    }

    #[track_caller]
    pub(crate) fn rms_norm_by(&self, weight: &Handle, epsilon: f64) -> Self {
        norm("rms_norm", [&self.handle, weight], |[x, weight]| {
            x.f_rms_norm(weight.size1()?, Some(weight), epsilon)
        })
        .or_panic()
    }

    /// Normalises each of `groups` runs of channels, which are the second axis, over the later axes.
    #[track_caller]
    pub(crate) fn group_norm(
        &self,
        groups: usize,
        [weight, bias]: [&Handle; 2],
        epsilon: f64,
    ) -> Self {
        norm("group_norm", [&self.handle, weight, bias], |[x, weight, bias]| {
            x.f_group_norm(saturate(groups), Some(weight), Some(bias), epsilon, true)
        })
        .or_panic()
    }

    /// Divides by the 2-norm along `axis`, or by `1e-12` if that is smaller.
    #[track_caller]
    pub fn normalize<A, const K: i64>(&self, _axis: A) -> Self
    where
        S: Has<A, K>,
        T: Float,
    {
        self.unary("normalize", |x| -> Result<_> {
            // In `f16` the norm can overflow, and that least one is 0.
            let kind = x.f_kind()?;
            let wide = x.f_to_kind(if kind == Kind::Double { kind } else { Kind::Float })?;
            let norm = number::at_least(&number::norm_along(&wide, K)?, 1e-12.into())?;
            Ok(wide.f_div(&norm)?.f_to_kind(kind)?)
        })
    }

    /// If `training`, zeroes each element with this `probability` and scales up the rest.
    #[track_caller]
    pub fn dropout(&self, probability: f64, training: bool) -> Self
    where
        T: Float,
    {
        self.unary("dropout", |x| x.f_dropout(probability, training))
    }
}

/// `op` of a tensor and its norm's weights.
#[inline]
fn norm<S: Shape, T: DType, D: Device, const N: usize>(
    name: &str,
    inputs: [&Handle; N],
    op: impl FnOnce([&tch::Tensor; N]) -> Raw,
) -> Result<Tensor<S, T, D>> {
    apply(name, &inputs, || {
        let kind = inputs[0].tch.f_kind()?;
        if kind == inputs[1].tch.f_kind()? || inputs[1].tch.f_kind()? != Kind::Float {
            return Ok(op(inputs.map(|input| &input.tch))?);
        }
        let wider = if kind == Kind::Double { kind } else { Kind::Float };
        let wide = inputs.iter().map(|input| input.tch.f_to_kind(wider));
        let wide = wide.collect::<Result<Vec<_>, _>>()?;
        Ok(op(std::array::from_fn(|index| &wide[index]))?.f_to_kind(kind)?)
    })
}

#[inline]
fn embedding<S: Shape, T: DType, D: Device>(
    table: &Handle,
    indices: &Handle,
    padding: Option<usize>,
    bounds: Bounds,
) -> Result<Tensor<S, T, D>> {
    apply("embedding", &[table, indices], || {
        let op = || {
            tch::Tensor::f_embedding(
                &table.tch,
                &indices.tch,
                padding.map_or(-1, saturate),
                false,
                false,
            )
        };
        bounds.around(&indices.tch, table.length(0)?, None, op)
    })
}
