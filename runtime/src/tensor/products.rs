//! Matrix products and attention.

use super::call::{OrPanic, apply, broadcast_error, conform, dtype_error, shape_error};
use super::{Handle, Tensor};
use crate::device::Device;
use crate::device::same::SameDevice;
use crate::dtype::promote::SameDType;
use crate::dtype::{DType, Float, Numeric};
use crate::error::{Error, Result};
use crate::shape::broadcast::Broadcast;
use crate::shape::matmul::{Matmul, Transpose};
use crate::shape::{Dim, EndsWith, Shape};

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

/// The shape of the scores of queries `Q` against keys `K`.
type Scores<Q, K> = <Q as Matmul<<K as Transpose>::Out>>::Out;
/// The shape of the attention of queries `Q` to keys `K` and values `V`.
type Attended<Q, K, V> = <Scores<Q, K> as Matmul<V>>::Out;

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
        S: EndsWith<I>,
        T: Float,
    {
        let (x, w) = (self.as_tch(), weight.as_tch());
        let inputs = [&self.handle, &weight.handle, bias.map_or(&self.handle, |bias| &bias.handle)];
        apply("linear", &inputs[..2 + usize::from(bias.is_some())], || {
            x.f_linear(w, bias.map(Tensor::as_tch)).map_err(|error| explain(x, &w.tr(), error))
        })
        .or_panic()
    }

    /// Scaled dot-product attention of these queries `[.., L, E]` to `keys` `[.., N, E]` and
    /// `values` `[.., N, V]`. The result is `[.., L, V]`.
    #[track_caller]
    pub fn attention<K: Transpose, V: Shape>(
        &self,
        keys: &Tensor<K, T, D>,
        values: &Tensor<V, T, D>,
    ) -> Tensor<Attended<S, K, V>, T, D>
    where
        S: Matmul<<K as Transpose>::Out, Out: Matmul<V>>,
        T: Float,
    {
        attend("attention", &[&self.handle, &keys.handle, &values.handle], false).or_panic()
    }

    /// As [`attention`](Self::attention), where no query sees a later key.
    ///
    /// The queries are the last `L` of the `N` positions, as they are after a cache of keys.
    #[track_caller]
    pub fn causal_attention<K: Transpose, V: Shape>(
        &self,
        keys: &Tensor<K, T, D>,
        values: &Tensor<V, T, D>,
    ) -> Tensor<Attended<S, K, V>, T, D>
    where
        S: Matmul<<K as Transpose>::Out, Out: Matmul<V>>,
        T: Float,
    {
        attend("causal_attention", &[&self.handle, &keys.handle, &values.handle], true).or_panic()
    }

    /// As [`attention`](Self::attention), where a query sees only the keys that `mask`, which
    /// broadcasts to `[.., L, N]`, marks true.
    #[track_caller]
    pub fn masked_attention<K: Transpose, V: Shape, M: Transpose>(
        &self,
        keys: &Tensor<K, T, D>,
        values: &Tensor<V, T, D>,
        mask: &Tensor<M, bool, D>,
    ) -> Tensor<Attended<S, K, V>, T, D>
    where
        S: Matmul<<K as Transpose>::Out, Out: Matmul<V> + Broadcast<M>>,
        T: Float,
    {
        let inputs = [&self.handle, &keys.handle, &values.handle, &mask.handle];
        attend("masked_attention", &inputs, false).or_panic()
    }

    /// As [`attention`](Self::attention), with `bias`, which broadcasts to `[.., L, N]`, added to
    /// the scaled scores. It may be learned, and `-inf` in it hides a key.
    #[track_caller]
    pub fn biased_attention<K: Transpose, V: Shape, M: Transpose>(
        &self,
        keys: &Tensor<K, T, D>,
        values: &Tensor<V, T, D>,
        bias: &Tensor<M, T, D>,
    ) -> Tensor<Attended<S, K, V>, T, D>
    where
        S: Matmul<<K as Transpose>::Out, Out: Matmul<V> + Broadcast<M>>,
        T: Float,
    {
        let inputs = [&self.handle, &keys.handle, &values.handle, &bias.handle];
        // libtorch would take a dynamic bias that holds `bool`s for a mask.
        match dtype_error(self.as_tch(), bias.as_tch()) {
            Some(error) => apply("biased_attention", &inputs, || Err(error)),
            None => attend("biased_attention", &inputs, false),
        }
        .or_panic()
    }
}

/// Attention on `inputs`: queries, keys, values and perhaps a mask or a bias.
fn attend<S: Shape, T: DType, D: Device>(
    name: &str,
    inputs: &[&Handle],
    causal: bool,
) -> Result<Tensor<S, T, D>> {
    apply(name, inputs, || {
        let [q, k, v] = [inputs[0], inputs[1], inputs[2]];
        let (queries, keys) = (q.length(-2)?, k.length(-2)?);
        // libtorch's fused CPU kernel does not compare the numbers of keys and values.
        for (a, b) in [(q.length(-1)?, k.length(-1)?), (keys, v.length(-2)?)] {
            if a != b {
                let inner = format!("the inner axes are `{a}` and `{b}`");
                return Err(shape_error(format!("cannot multiply matrices: {inner}")));
            }
        }
        if causal && queries > keys {
            return Err(shape_error(format!("{queries} queries cannot follow only {keys} keys")));
        }
        // libtorch's own causal mask takes the queries for the first positions.
        let mask = if causal && 1 < queries && queries < keys {
            let options = (tch::Kind::Bool, q.device.into());
            Some(tch::Tensor::f_ones([queries, keys], options)?.f_tril(keys - queries)?)
        } else {
            inputs.get(3).map(|mask| mask.tch.shallow_clone())
        };
        let square = causal && queries == keys;
        conform::<S, T>(tch::Tensor::f_scaled_dot_product_attention(
            &q.tch, &k.tch, &v.tch, mask, 0.0, square, None, false,
        )?)
    })
}
