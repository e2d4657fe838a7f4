//! Gradients.

use super::Tensor;
use super::call::{OrPanic, run, shape_error};
use crate::device::Device;
use crate::dtype::{DType, Float};
use crate::error::{Error, ErrorKind, Result};
use crate::shape::Shape;
use crate::shape::same::SameShape;
use crate::sys::autograd::{InferenceMode, gradient, recording};
use crate::sys::inspect::inspect;

/// Runs `body` without recording gradients on this thread, and restores the mode even on a panic.
pub fn no_grad<R>(body: impl FnOnce() -> R) -> R {
    recording(false, body)
}

/// As [`no_grad`], and faster on small tensors, since their views and writes go untracked.
///
/// Outside, a tensor that was made in `body` can be read, but not written in place or kept for a backward
/// pass: `clone()` it first. So make a cache inside, and a model that is to train outside.
pub fn inference_mode<R>(body: impl FnOnce() -> R) -> R {
    let _mode = InferenceMode::enter();
    body()
}

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// The same elements, without their history.
    #[inline]
    #[track_caller]
    pub fn detach(&self) -> Self {
        self.unary("detach", tch::Tensor::f_detach)
    }

    /// The same elements as a new autograd leaf, whose gradient `backward` will keep.
    #[track_caller]
    pub fn with_grad(&self) -> Self
    where
        T: Float,
    {
        self.unary("with_grad", |x| x.f_detach()?.f_set_requires_grad(true))
    }

    /// Whether autograd records operations on this tensor.
    pub fn requires_grad(&self) -> bool {
        self.as_tch().requires_grad()
    }

    /// The gradient that `backward` has accumulated in this leaf, if any. It is not a copy, unless
    /// it is sparse.
    ///
    /// # Panics
    /// In a job of several ranks, between `DataParallel::accumulate` and the end of the step.
    #[track_caller]
    pub fn grad(&self) -> Option<Self> {
        let read = run("grad", &[&self.handle], || {
            let meta = inspect(self.as_tch())?;
            if let Some(note) = meta.note() {
                note.set_independent();
                note.expect_shown()?;
            }
            gradient(self.as_tch(), &meta)
        });
        read.or_panic().map(|gradient| Self::assume(gradient, self.handle.device))
    }

    /// Adds the gradient of this scalar to every leaf that it was computed from.
    #[track_caller]
    pub fn backward(&self)
    where
        S: SameShape<()>,
        T: Float,
    {
        self.try_backward().or_panic();
    }

    /// As [`backward`](Self::backward), with an error where that panics.
    pub fn try_backward(&self) -> Result<()>
    where
        S: SameShape<()>,
        T: Float,
    {
        run("backward", &[&self.handle], || Ok(self.differentiable()?.f_backward()?))
    }

    /// The gradient of this scalar with respect to `input`, which may be on any device.
    ///
    /// No leaf's `grad` changes, and the result can itself be differentiated.
    #[track_caller]
    pub fn gradient<R: Shape, U: Float, E: Device>(
        &self,
        input: &Tensor<R, U, E>,
    ) -> Tensor<R, U, E>
    where
        S: SameShape<()>,
        T: Float,
    {
        run("gradient", &[&self.handle], || {
            let (outputs, inputs) = ([self.differentiable()?], [input.as_tch()]);
            let gradient = tch::Tensor::f_run_backward(&outputs, &inputs, true, true)?.pop();
            match gradient.filter(tch::Tensor::defined) {
                Some(gradient) => Tensor::from_tch_on(gradient, input.device()),
                None => Err(Error::new(ErrorKind::Invalid, "it was not computed from the input")),
            }
        })
        .or_panic()
    }

    fn differentiable(&self) -> Result<&tch::Tensor> {
        if self.numel() != 1 {
            return Err(shape_error(format!(
                "shape `{:?}` does not match shape `[]`",
                self.shape()
            )));
        }
        if !self.requires_grad() {
            let message = "nothing to differentiate: the tensor was computed from no trainable \
                           parameter, or inside `no_grad`";
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        Ok(self.as_tch())
    }
}
