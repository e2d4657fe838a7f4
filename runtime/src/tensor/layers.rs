//! The functions behind common layers, and losses.

use tch::Reduction;

use super::call::{OrPanic, apply, shape_error};
use super::index::Bounds;
use super::reshape::elements;
use super::{Handle, Tensor};
use crate::device::Device;
use crate::device::same::SameDevice;
use crate::dtype::promote::SameDType;
use crate::dtype::{DType, Float};
use crate::error::Result;
use crate::shape::locate::AxisAt;
use crate::shape::same::SameShape;
use crate::shape::{Dim, EndsWith, Shape};
use crate::sys::inspect::inspect;
use crate::sys::sizes::sizes;

/// The target that `cross_entropy` leaves out, as in PyTorch.
const IGNORED: i64 = -100;

fn expect_same(a: &[i64], b: &[i64]) -> Result<()> {
    if a == b {
        Ok(())
    } else {
        Err(shape_error(format!("shape `{a:?}` does not match shape `{b:?}`")))
    }
}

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
        embedding(&self.handle, &indices.handle, Bounds::OnFailure).or_panic()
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
        embedding(&self.handle, &indices.handle, Bounds::First)
    }
}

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
        S: EndsWith<W>,
        T: Float,
    {
        apply("layer_norm", &[&self.handle, &weight.handle, &bias.handle], || {
            let (width, weight, bias) = (weight.handle.length(0)?, weight.as_tch(), bias.as_tch());
            Ok(self.as_tch().f_layer_norm(width, Some(weight), Some(bias), epsilon, true)?)
        })
        .or_panic()
    }

    /// Divides the last axis by its root mean square, then scales it. Half-precision elements are
    /// squared in `f32`, so they do not overflow.
    #[track_caller]
    pub fn rms_norm<W: Dim>(&self, weight: &Tensor<(W,), T, D>, epsilon: f64) -> Self
    where
        S: EndsWith<W>,
        T: Float,
    {
        apply("rms_norm", &[&self.handle, &weight.handle], || {
            let width = weight.handle.length(0)?;
            Ok(self.as_tch().f_rms_norm(width, Some(weight.as_tch()), epsilon)?)
        })
        .or_panic()
    }

    /// If `training`, zeroes each element with this `probability` and scales up the rest.
    #[track_caller]
    pub fn dropout(&self, probability: f64, training: bool) -> Self
    where
        T: Float,
    {
        self.unary("dropout", |x| x.f_dropout(probability, training))
    }

    /// The mean cross-entropy of these logits, whose last axis is the classes, against the class
    /// indices in `targets`. A target of -100 is left out.
    #[track_caller]
    pub fn cross_entropy<R: Shape, I: SameDType<i64>, E: Device>(
        &self,
        targets: &Tensor<R, I, E>,
    ) -> Tensor<(), T, D::Out>
    where
        S: AxisAt<-1, Without: SameShape<R>>,
        T: Float,
        D: SameDevice<E>,
    {
        cross_entropy(&self.handle, &targets.handle, Bounds::OnFailure).or_panic()
    }

    /// As [`cross_entropy`](Self::cross_entropy), with an error for a target out of range.
    pub fn try_cross_entropy<R: Shape, I: SameDType<i64>, E: Device>(
        &self,
        targets: &Tensor<R, I, E>,
    ) -> Result<Tensor<(), T, D::Out>>
    where
        S: AxisAt<-1, Without: SameShape<R>>,
        T: Float,
        D: SameDevice<E>,
    {
        cross_entropy(&self.handle, &targets.handle, Bounds::First)
    }
}

#[inline]
fn embedding<S: Shape, T: DType, D: Device>(
    table: &Handle,
    indices: &Handle,
    bounds: Bounds,
) -> Result<Tensor<S, T, D>> {
    apply("embedding", &[table, indices], || {
        let op = || tch::Tensor::f_embedding(&table.tch, &indices.tch, -1, false, false);
        bounds.around(&indices.tch, table.length(0)?, None, op)
    })
}

fn cross_entropy<T: DType, D: Device>(
    logits: &Handle,
    targets: &Handle,
    bounds: Bounds,
) -> Result<Tensor<(), T, D>> {
    apply("cross_entropy", &[logits, targets], || {
        let (classes, x, y) = (logits.length(-1)?, &logits.tch, &targets.tch);
        let (own, wanted) = (sizes(x)?, sizes(y)?);
        expect_same(&own[..own.len() - 1], &wanted)?;
        let loss = |x: &tch::Tensor, y: &tch::Tensor| {
            x.f_cross_entropy_loss::<&tch::Tensor>(y, None, Reduction::Mean, IGNORED, 0.0)
        };
        // With more than two axes, libtorch looks for the classes in the second.
        bounds.around(y, classes, Some(IGNORED), || match wanted.len() {
            0 | 1 => loss(x, y),
            _ => loss(&x.f_reshape([elements(&wanted), classes])?, &y.f_reshape(-1)?),
        })
    })
}

macro_rules! losses {
    ($($name:ident: $op:expr, $doc:literal;)*) => {
        impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {$(
            #[doc = $doc]
            ///
            /// The shapes must be equal: unlike PyTorch, it never broadcasts them.
            #[track_caller]
            pub fn $name<R: Shape, U: DType, E: Device>(
                &self,
                target: &Tensor<R, U, E>,
            ) -> Tensor<(), T::Out, D::Out>
            where
                S: SameShape<R>,
                T: Float + SameDType<U>,
                D: SameDevice<E>,
            {
                paired_loss(stringify!($name), &self.handle, &target.handle, $op).or_panic()
            }
        )*}
    };
}

losses! {
    mse_loss: |x, y| x.f_mse_loss(y, Reduction::Mean), "The mean squared difference from `target`.";
    l1_loss: |x, y| x.f_l1_loss(y, Reduction::Mean), "The mean absolute difference from `target`.";
    binary_cross_entropy_with_logits:
        |x, y| x.f_binary_cross_entropy_with_logits::<&tch::Tensor>(y, None, None, Reduction::Mean),
        "The mean cross-entropy of these logits against the probabilities in `target`.";
}

fn paired_loss<T: DType, D: Device>(
    name: &str,
    input: &Handle,
    target: &Handle,
    op: impl FnOnce(&tch::Tensor, &tch::Tensor) -> super::call::Raw,
) -> Result<Tensor<(), T, D>> {
    apply(name, &[input, target], || {
        let (x, y) = (inspect(&input.tch)?, inspect(&target.tch)?);
        expect_same(x.sizes(), y.sizes())?;
        if x.kind()? != y.kind()?
            && let Some(error) = super::call::dtype_error(&input.tch, &target.tch)
        {
            return Err(error);
        }
        Ok(op(&input.tch, &target.tch)?)
    })
}
