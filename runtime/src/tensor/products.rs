//! Matrix products.

use super::Tensor;
use super::call::{OrPanic, apply, broadcast_error, dtype_error, shape_error};
use crate::device::Device;
use crate::device::same::SameDevice;
use crate::dtype::promote::{Promote, SameDType};
use crate::dtype::{DType, Float, Numeric};
use crate::error::{Error, Result};
use crate::shape::matmul::Matmul;
use crate::shape::{Dim, LastAxis, Shape};
use crate::sys::{many_rows, one_row};

/// Why `left` and `right` cannot be multiplied, in the compiler's words if it has some.
#[cold]
fn explain(left: &tch::Tensor, right: &tch::Tensor, error: tch::TchError) -> Error {
    let (a, b) = (left.size(), right.size());
    let stack = |sizes: &[i64]| sizes.len().saturating_sub(2);
    let why = match (a.last(), b.get(stack(&b))) {
        (Some(k), Some(j)) if k == j => broadcast_error(&a[..stack(&a)], &b[..stack(&b)]),
        (Some(k), Some(j)) => Some(shape_error(format!(
            "cannot multiply matrices: the inner axes are `{k}` and `{j}`"
        ))),
        _ => Some(shape_error(format!("cannot multiply matrices of shapes `{a:?}` and `{b:?}`"))),
    };
    why.or_else(|| dtype_error(left, right)).unwrap_or(error.into())
}

#[allow(clippy::type_complexity)]
impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// The matrix product, as PyTorch's `matmul`: a vector stands for a row or a column, and the
    /// axes before the last two broadcast.
    #[inline]
    #[track_caller]
    pub fn matmul<R: Shape, U: DType, E: Device>(
        &self,
        other: &Tensor<R, U, E>,
    ) -> Tensor<<S as Matmul<R>>::Out, T::Out, D::Out>
    where
        S: Matmul<R>,
        T: Numeric + SameDType<U>,
        D: SameDevice<E>,
        D::HasNoMatmulFor<T>: Sized,
    {
        self.try_matmul(other).or_panic()
    }

    /// As [`matmul`](Self::matmul), with an error where that panics.
    #[inline]
    pub fn try_matmul<R: Shape, U: DType, E: Device>(
        &self,
        other: &Tensor<R, U, E>,
    ) -> Result<Tensor<<S as Matmul<R>>::Out, T::Out, D::Out>>
    where
        S: Matmul<R>,
        T: Numeric + SameDType<U>,
        D: SameDevice<E>,
        D::HasNoMatmulFor<T>: Sized,
    {
        let (a, b) = (self.as_tch(), other.as_tch());
        apply("matmul", &[&self.handle, &other.handle], || {
            // libtorch skips its own comparison for some empty products.
            if (T::KIND.is_none() || U::KIND.is_none())
                && a.f_kind()? != b.f_kind()?
                && let Some(error) = dtype_error(a, b)
            {
                return Err(error);
            }
            a.f_matmul(b).map_err(|error| explain(a, b, error))
        })
    }

    /// PyTorch's `linear`: the last axis times the transpose of `weight`, plus `bias`.
    #[inline]
    #[track_caller]
    pub fn linear<I: Dim, O: Dim>(
        &self,
        weight: &Tensor<(O, I), T, D>,
        bias: Option<&Tensor<(O,), T, D>>,
    ) -> Tensor<S::WithLast<O>, T, D>
    where
        S: LastAxis<I>,
        T: Float,
    {
        let (x, w) = (self.as_tch(), weight.as_tch());
        let inputs = [&self.handle, &weight.handle, bias.map_or(&self.handle, |bias| &bias.handle)];
        apply("linear", &inputs[..2 + usize::from(bias.is_some())], || {
            let bias = bias.map(Tensor::as_tch);
            for faster in [one_row::linear, many_rows::linear] {
                if let Some(result) = faster(x, w, bias)? {
                    return Ok(result);
                }
            }
            x.f_linear(w, bias).map_err(|error| explain(x, &w.tr(), error))
        })
        .or_panic()
    }
}

impl<M: Dim, T: Numeric, D: Device> Tensor<(M,), T, D> {
    /// The product of each element with each of `other`, with a row for each of this vector's.
    #[track_caller]
    pub fn outer<N: Dim, U: DType, E: Device>(
        &self,
        other: &Tensor<(N,), U, E>,
    ) -> Tensor<(M, N), T::Out, D::Out>
    where
        T: Promote<U, (M,), (N,)>,
        D: SameDevice<E>,
    {
        let op = || Ok(self.as_tch().f_outer(other.as_tch())?);
        apply("outer", &[&self.handle, &other.handle], op).or_panic()
    }
}
