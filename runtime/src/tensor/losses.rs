//! Losses. Those of 16-bit inputs are computed in `f32`, and rounded once at the end.

use std::marker::PhantomData;

use smallvec::SmallVec;
use tch::Kind;
use tch::Reduction::{Mean, Sum};

use super::call::{OrPanic, Raw, apply, dtype_error, shape_error};
use super::index::Bounds;
use super::reshape::elements;
use super::{Handle, Tensor};
use crate::device::Device;
use crate::device::same::SameDevice;
use crate::dtype::promote::SameDType;
use crate::dtype::{DType, Float};
use crate::error::{Error, ErrorKind, Result};
use crate::shape::locate::AxisAt;
use crate::shape::same::SameShape;
use crate::shape::{Dim, Shape};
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

/// `op` of `x`, in at least `f32`, with `x`'s dtype.
#[inline]
fn in_f32(x: &tch::Tensor, op: impl FnOnce(&tch::Tensor) -> Raw) -> Raw {
    match x.f_kind()? {
        narrow @ (Kind::Half | Kind::BFloat16) => op(&x.f_to_kind(Kind::Float)?)?.f_to_kind(narrow),
        _ => op(x),
    }
}

/// The options of [`Tensor::cross_entropy_with`], with PyTorch's meanings.
///
/// ```
/// use typetorch::{nn::CrossEntropy, prelude::*};
///
/// let (logits, labels) = (Tensor::<S2<4, 3>, f32, _>::randn(Cpu), Tensor::from_array([0_i64, 2, 1, -100], Cpu));
/// let rare_first = Tensor::from_array([5.0, 1.0, 1.0], Cpu);
/// let loss = logits.cross_entropy_with(&labels, CrossEntropy::mean().weights(&rare_first).smoothing(0.1));
/// let losses: Tensor<S1<4>, f32, Cpu> = logits.cross_entropy_with(&labels, CrossEntropy::each());
/// ```
#[must_use]
#[doc(alias("CrossEntropyLoss"))]
pub struct CrossEntropy<'a, M, T, D> {
    reduction: tch::Reduction,
    weights: Option<&'a Handle>,
    smoothing: f64,
    ignored: i64,
    types: PhantomData<fn(M, T, D)>,
}

/// What is left of the targets' shape: `()` for one number, or [`Each`].
pub trait Reduction {
    /// The shape of the loss, for targets of the shape `R`.
    type Out<R: Shape>: Shape;
}

/// A loss for each target.
pub enum Each {}

impl Reduction for () {
    type Out<R: Shape> = ();
}

impl Reduction for Each {
    type Out<R: Shape> = R;
}

impl<T: DType, D: Device> CrossEntropy<'_, (), T, D> {
    /// The mean over the targets that count, by their weights.
    pub fn mean() -> Self {
        Self::reduced(Mean)
    }

    /// The sum over the targets.
    pub fn sum() -> Self {
        Self::reduced(Sum)
    }
}

impl<T: DType, D: Device> CrossEntropy<'_, Each, T, D> {
    /// A loss for each target, which is 0 for one that is left out.
    #[doc(alias("none"))]
    pub fn each() -> Self {
        Self::reduced(tch::Reduction::None)
    }
}

impl<'a, M, T: DType, D: Device> CrossEntropy<'a, M, T, D> {
    fn reduced(reduction: tch::Reduction) -> Self {
        Self { reduction, weights: None, smoothing: 0.0, ignored: IGNORED, types: PhantomData }
    }

    /// Gives each class a weight.
    pub fn weights<C: Dim>(self, weights: &'a Tensor<(C,), T, D>) -> Self {
        Self { weights: Some(&weights.handle), ..self }
    }

    /// Spreads this share of each target evenly over the classes.
    #[doc(alias("label_smoothing"))]
    pub fn smoothing(self, share: f64) -> Self {
        Self { smoothing: share, ..self }
    }

    /// Leaves out targets of this value, and not those of -100.
    #[doc(alias("ignore_index"))]
    pub fn ignore(self, target: i64) -> Self {
        Self { ignored: target, ..self }
    }

    fn run<R: Shape, E: Device>(
        self,
        logits: &Handle,
        targets: &Handle,
        bounds: Bounds,
    ) -> Result<Tensor<R, T, E>> {
        let inputs: SmallVec<_, 3> = [logits, targets].into_iter().chain(self.weights).collect();
        apply("cross_entropy", &inputs, || {
            let (classes, x, y) = (logits.length(-1)?, &logits.tch, &targets.tch);
            let (own, wanted) = (sizes(x)?, sizes(y)?);
            expect_same(&own[..own.len() - 1], &wanted)?;
            if !(0.0..=1.0).contains(&self.smoothing) {
                let message = format!("expected a smoothing from 0 to 1, found {}", self.smoothing);
                return Err(Error::new(ErrorKind::Invalid, message));
            }
            let loss = |x: &tch::Tensor, y: &tch::Tensor| {
                let weights = self.weights.map(|weights| weights.tch.f_to_kind(x.f_kind()?));
                let (reduction, ignored, smoothing) =
                    (self.reduction, self.ignored, self.smoothing);
                x.f_cross_entropy_loss(y, weights.transpose()?, reduction, ignored, smoothing)
            };
            // With more than two axes, libtorch looks for the classes in the second.
            let by_rows = |x: &tch::Tensor| match wanted.len() {
                0 | 1 => loss(x, y),
                _ => {
                    let loss =
                        loss(&x.f_reshape([elements(&wanted), classes])?, &y.f_reshape(-1)?)?;
                    if loss.dim() == 0 { Ok(loss) } else { loss.f_view(&*wanted) }
                }
            };
            bounds.around(y, classes, Some(self.ignored), || in_f32(x, by_rows))
        })
    }
}

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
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
        CrossEntropy::<_, T, D>::mean()
            .run(&self.handle, &targets.handle, Bounds::OnFailure)
            .or_panic()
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
        CrossEntropy::<_, T, D>::mean().run(&self.handle, &targets.handle, Bounds::First)
    }

    /// As [`cross_entropy`](Self::cross_entropy), with [options](CrossEntropy).
    #[track_caller]
    pub fn cross_entropy_with<R: Shape, I: SameDType<i64>, E: Device, M: Reduction>(
        &self,
        targets: &Tensor<R, I, E>,
        options: CrossEntropy<'_, M, T, D>,
    ) -> Tensor<M::Out<R>, T, D::Out>
    where
        S: AxisAt<-1, Without: SameShape<R>>,
        T: Float,
        D: SameDevice<E>,
    {
        options.run(&self.handle, &targets.handle, Bounds::OnFailure).or_panic()
    }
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
    mse_loss: |x, y| x.f_mse_loss(y, Mean), "The mean squared difference from `target`.";
    l1_loss: |x, y| x.f_l1_loss(y, Mean), "The mean absolute difference from `target`.";
    binary_cross_entropy_with_logits:
        |x, y| x.f_binary_cross_entropy_with_logits::<&tch::Tensor>(y, None, None, Mean),
        "The mean cross-entropy of these logits against the probabilities in `target`.";
}

fn paired_loss<T: DType, D: Device>(
    name: &str,
    input: &Handle,
    target: &Handle,
    op: impl FnOnce(&tch::Tensor, &tch::Tensor) -> Raw,
) -> Result<Tensor<(), T, D>> {
    apply(name, &[input, target], || {
        let (x, y) = (inspect(&input.tch)?, inspect(&target.tch)?);
        expect_same(x.sizes(), y.sizes())?;
        if x.kind()? != y.kind()?
            && let Some(error) = dtype_error(&input.tch, &target.tch)
        {
            return Err(error);
        }
        let wide = |x: &tch::Tensor| match x.f_kind()? {
            kind if kind == target.tch.f_kind()? => op(x, &target.tch),
            kind => op(x, &target.tch.f_to_kind(kind)?),
        };
        Ok(in_f32(&input.tch, wide)?)
    })
}
