//! Scaled dot-product attention, on libtorch's fused kernels.

use std::marker::PhantomData;

use smallvec::SmallVec;

use super::call::{OrPanic, apply, conform, dtype_error, shape_error};
use super::{Handle, Tensor};
use crate::device::Device;
use crate::dtype::{DType, Float};
use crate::error::{Error, ErrorKind, Result};
use crate::shape::broadcast::Broadcast;
use crate::shape::matmul::{Inner, Matmul, Transpose};
use crate::shape::{Dim, Shape};
use crate::sys::{attention::AttentionCall, number, sizes::sizes};

/// The options of [`Tensor::attend`]. A key is seen only if all of them allow it, and a query that sees
/// none gives zeros.
///
/// ```
/// use typetorch::{nn::Attention, prelude::*};
///
/// let queries = Tensor::<S4<2, 6, 5, 8>, f32, _>::randn(Cpu);
/// let keys = Tensor::<S4<2, 3, 5, 8>, f32, _>::randn(Cpu); // each head serves two of the queries'
/// let is_text = Tensor::from_array([[true; 5], [false, false, true, true, true]], Cpu);
/// let mixed = queries.attend(&keys, &keys, Attention::new().causal().padding(&is_text));
/// assert_eq!(mixed.shape(), [2, 6, 5, 8]);
/// ```
#[must_use]
#[doc(alias("scaled_dot_product_attention", "sdpa"))]
pub struct Attention<'a, T, D> {
    causal: bool,
    /// The operands have four axes, and the queries' heads are a multiple of the others'.
    grouped: bool,
    scale: Option<f64>,
    dropout: f64,
    padding: Option<&'a Handle>,
    mask: Option<&'a Handle>,
    bias: Option<&'a Handle>,
    types: PhantomData<fn(T, D)>,
}

impl<T: DType, D: Device> Default for Attention<'_, T, D> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a, T: DType, D: Device> Attention<'a, T, D> {
    /// Every query sees every key, and the scores are divided by the root of the queries' width.
    pub fn new() -> Self {
        let (causal, grouped, padding, mask, bias) = (false, false, None, None, None);
        Self { causal, grouped, scale: None, dropout: 0.0, padding, mask, bias, types: PhantomData }
    }

    /// No query sees a later key. The queries are the last positions, as they are after a cache of keys.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Multiplies the scores by `factor` instead.
    pub fn scale(self, factor: f64) -> Self {
        Self { scale: Some(factor), ..self }
    }

    /// If `training`, zeroes each weight with this `probability` and scales up the rest.
    pub fn dropout(self, probability: f64, training: bool) -> Self {
        Self { dropout: if training { probability } else { 0.0 }, ..self }
    }

    /// Only the keys that `is_text`, with a row for each of the batch, marks true are seen.
    #[doc(alias("attention_mask", "key_padding_mask"))]
    pub fn padding<B: Dim, N: Dim>(self, is_text: &'a Tensor<(B, N), bool, D>) -> Self {
        Self { padding: Some(&is_text.handle), ..self }
    }

    /// A query sees only the keys that `mask`, which broadcasts to the scores, marks true.
    pub fn mask<M: Transpose>(self, mask: &'a Tensor<M, bool, D>) -> Self {
        Self { mask: Some(&mask.handle), ..self }
    }

    /// Adds `bias`, which broadcasts to the scores, after they are scaled.
    pub fn bias<M: Transpose>(self, bias: &'a Tensor<M, T, D>) -> Self {
        Self { bias: Some(&bias.handle), ..self }
    }

    #[track_caller]
    fn run<Q: Shape, K: Shape, V: Shape, R: Shape>(
        self,
        name: &str,
        queries: &Tensor<Q, T, D>,
        keys: &Tensor<K, T, D>,
        values: &Tensor<V, T, D>,
    ) -> Tensor<R, T, D> {
        let operands = [&queries.handle, &keys.handle, &values.handle];
        let masks = [self.padding, self.mask, self.bias].into_iter().flatten();
        let inputs: SmallVec<_, 6> = operands.into_iter().chain(masks).collect();
        let op = || conform::<R, T>(self.compute(operands)?);
        apply(name, &inputs, op).or_panic()
    }

    fn compute(&self, [q, k, v]: [&Handle; 3]) -> Result<tch::Tensor> {
        let (queries, keys) = (q.length(-2)?, k.length(-2)?);
        // libtorch's fused CPU kernel does not compare the numbers of keys and values.
        for (a, b) in [(q.length(-1)?, k.length(-1)?), (keys, v.length(-2)?)] {
            if a != b {
                let inner = format!("the inner axes are `{a}` and `{b}`");
                return Err(shape_error(format!("cannot multiply matrices: {inner}")));
            }
        }
        if self.causal && queries > keys {
            return Err(shape_error(format!("{queries} queries cannot follow only {keys} keys")));
        }
        if !(0.0..=1.0).contains(&self.dropout) {
            let message =
                format!("expected a dropout probability from 0 to 1, found {}", self.dropout);
            return Err(Error::new(ErrorKind::Invalid, message));
        }
        let group = if self.grouped { group_size([q, k, v])? } else { 1 };
        let mask = self.joint_mask(q, keys)?;
        let causal = self.causal && queries == keys && queries > 1 && mask.is_none();
        let call = AttentionCall {
            operands: [&q.tch, &k.tch, &v.tch],
            mask: mask.as_ref(),
            dropout: self.dropout,
            causal,
            scale: self.scale,
            group,
        };
        if group == 1 || queries != 1 || self.mask.or(self.bias).is_some() {
            return call.run();
        }
        // One position's heads become a group's rows, so that each key is read once.
        let (batch, heads, width) = (q.length(0)?, q.length(1)?, q.length(3)?);
        let rows = q.tch.f_reshape([batch, heads / group, group, width])?;
        let mixed = AttentionCall { operands: [&rows, &k.tch, &v.tch], group: 1, ..call }.run()?;
        Ok(mixed.f_reshape([batch, heads, 1, v.length(3)?])?)
    }

    /// All that hides or shifts a score, as one tensor. `None` if the kernel needs none.
    fn joint_mask(&self, q: &Handle, keys: i64) -> Result<Option<tch::Tensor>> {
        let (queries, mut masks) = (q.length(-2)?, Vec::new());
        if let Some(padding) = self.padding {
            let (expected, found) = ([q.length(0)?, keys], sizes(&padding.tch)?);
            if expected != *found {
                return Err(shape_error(format!(
                    "expected padding of shape {expected:?}, found {found:?}"
                )));
            }
            masks.push(padding.tch.f_unsqueeze(1)?.f_unsqueeze(1)?);
        }
        masks.extend(self.mask.map(|mask| mask.tch.shallow_clone()));
        // libtorch's own causal mask goes with no other, and takes the queries for the first positions.
        let is_alone = masks.is_empty() && self.bias.is_none() && queries == keys;
        if self.causal && queries > 1 && !is_alone {
            let options = (tch::Kind::Bool, q.device.into());
            masks.push(tch::Tensor::f_ones([queries, keys], options)?.f_tril(keys - queries)?);
        }
        let seen = masks.pop().map(|last| masks.iter().try_fold(last, |a, b| a.f_logical_and(b)));
        let seen = seen.transpose()?;
        let Some(Handle { tch: bias, .. }) = self.bias else { return Ok(seen) };
        // libtorch would take a dynamic bias that holds `bool`s for a mask.
        dtype_error(&q.tch, bias).map_or(Ok(()), Err)?;
        let hidden = |seen| number::where_else(&seen, bias, f64::NEG_INFINITY.into());
        seen.map_or_else(|| Ok(bias.shallow_clone()), hidden).map(Some)
    }
}

/// How many heads of the queries share each of the keys and values.
fn group_size([q, k, v]: [&Handle; 3]) -> Result<i64> {
    let (rows, heads, shared) = (q.length(0)?, q.length(1)?, k.length(1)?);
    if [k.length(0)?, v.length(0)?, v.length(1)?] != [rows, rows, shared] {
        return Err(shape_error("the batches, or the heads of the keys and values, differ".into()));
    }
    match heads.checked_div(shared).filter(|&group| group > 0 && group * shared == heads) {
        Some(group) => Ok(group),
        None => Err(shape_error(format!("{heads} heads cannot share {shared} equally"))),
    }
}

impl<B: Dim, H: Dim, L: Dim, E: Dim, T: Float, D: Device> Tensor<(B, H, L, E), T, D> {
    /// Attention of these queries, with [options](Attention). The axes are the batch, the heads, the
    /// positions and the width. Consecutive heads share one of `keys` and `values`, if those have fewer.
    #[track_caller]
    pub fn attend<G: Dim, N: Dim, F: Dim, V: Dim>(
        &self,
        keys: &Tensor<(B, G, N, F), T, D>,
        values: &Tensor<(B, G, N, V), T, D>,
        options: Attention<'_, T, D>,
    ) -> Tensor<(B, H, L, V), T, D>
    where
        E: Inner<F>,
    {
        Attention { grouped: true, ..options }.run("attend", self, keys, values)
    }
}

/// The shape of the scores of queries `Q` against keys `K`.
type Scores<Q, K> = <Q as Matmul<<K as Transpose>::Out>>::Out;
/// The shape of the attention of queries `Q` to keys `K` and values `V`.
type Attended<Q, K, V> = <Scores<Q, K> as Matmul<V>>::Out;

#[allow(clippy::type_complexity)]
impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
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
        Attention::new().run("attention", self, keys, values)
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
        Attention::new().causal().run("causal_attention", self, keys, values)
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
        Attention::new().mask(mask).run("masked_attention", self, keys, values)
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
        Attention::new().bias(bias).run("biased_attention", self, keys, values)
    }
}
