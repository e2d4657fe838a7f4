//! Putting elements in another order, repeating them, and adding others around them.

use super::Tensor;
use super::call::{OrPanic, apply, broadcast_error, expect_shape, run};
use super::index::Bounds;
use super::make::dims;
use crate::device::Device;
use crate::dtype::{DType, Number, Numeric};
use crate::error::Result;
use crate::sealed::Token;
use crate::shape::broadcast::Broadcast;
use crate::shape::length::{Length, saturate};
use crate::shape::locate::Has;
use crate::shape::{Dim, Dyn, Shape};
use crate::sys::{number, sizes::sizes};

#[allow(clippy::type_complexity)]
impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// The elements along `axis` from the least on, and their indices. Equal ones keep their order.
    #[track_caller]
    #[doc(alias("argsort"))]
    pub fn sort<A, const K: i64>(&self, _axis: A) -> (Self, Tensor<S, i64, D>)
    where
        S: Has<A, K>,
        T: Numeric,
    {
        self.sorted(K, false)
    }

    /// As [`sort`](Self::sort), from the greatest on.
    #[track_caller]
    pub fn sort_descending<A, const K: i64>(&self, _axis: A) -> (Self, Tensor<S, i64, D>)
    where
        S: Has<A, K>,
        T: Numeric,
    {
        self.sorted(K, true)
    }

    #[track_caller]
    fn sorted(&self, axis: i64, descending: bool) -> (Self, Tensor<S, i64, D>) {
        let op = || Ok(self.as_tch().f_sort_stable(true, axis, descending)?);
        let ((values, indices), device) =
            (run("sort", &[&self.handle], op).or_panic(), self.handle.device);
        (Tensor::assume(values, device), Tensor::assume(indices, device))
    }

    /// A copy with the items along `axis` in reverse.
    #[track_caller]
    pub fn flip<A, const K: i64>(&self, _axis: A) -> Self
    where
        S: Has<A, K>,
    {
        self.unary("flip", |x| x.f_flip(K))
    }

    /// A copy with each item `shift` places further along `axis`. Those that pass an end come in at the other.
    #[track_caller]
    pub fn roll<A, const K: i64>(&self, _axis: A, shift: i64) -> Self
    where
        S: Has<A, K>,
    {
        self.unary("roll", |x| x.f_roll(shift, K))
    }

    /// A copy with each item along `axis` there `times` in a row.
    #[track_caller]
    pub fn repeat_interleave<A, const K: i64>(
        &self,
        _axis: A,
        times: usize,
    ) -> Tensor<S::With<<S::Dim as Dim>::Resized>, T, D>
    where
        S: Has<A, K>,
    {
        self.unary("repeat_interleave", |x| {
            x.f_repeat_interleave_self_int(saturate(times), K, None)
        })
    }

    /// A view that repeats this tensor, by broadcasting, until it has the shape `R` with these `sizes`.
    #[track_caller]
    pub fn expand<R: Shape>(&self, sizes: impl AsRef<[usize]>) -> Tensor<R, T, D>
    where
        S: Broadcast<R>,
    {
        let (x, sizes) = (self.as_tch(), dims(sizes));
        apply("expand", &[&self.handle], || {
            expect_shape::<R>(&sizes)?;
            let expanded = x.f_expand(&*sizes, false);
            expanded.map_err(|error| broadcast_error(&x.size(), &sizes).unwrap_or(error.into()))
        })
        .or_panic()
    }

    /// A copy with `before` and `after` items of `value` at the ends of `axis`.
    #[track_caller]
    pub fn pad<A, const K: i64>(
        &self,
        _axis: A,
        before: usize,
        after: usize,
        value: impl Into<Number>,
    ) -> Tensor<S::With<<S::Dim as Dim>::Resized>, T, D>
    where
        S: Has<A, K>,
    {
        // libtorch's own takes the value as an `f64`, which rounds a large integer.
        let (value, place) = (value.into(), (self.dtype(), self.handle.device.into()));
        self.unary("pad", |x| -> Result<_> {
            self.handle.length(K)?;
            let end = |length| {
                let mut sizes = sizes(x)?;
                sizes[K.rem_euclid(x.dim() as i64) as usize] = saturate(length);
                number::full(&sizes, value, place)
            };
            Ok(tch::Tensor::f_cat(&[&end(before)?, x, &end(after)?], K)?)
        })
    }
}

impl<S: Shape, D: Device> Tensor<S, i64, D> {
    /// For each index, a new last axis of `classes` zeros with a 1 at that index.
    ///
    /// `classes` is a `usize`, or `Const::<N>` to keep it in the type.
    #[track_caller]
    pub fn one_hot<L: Length<Dyn>>(&self, classes: L) -> Tensor<S::Append<L::Out>, i64, D> {
        let classes = classes.get(Token);
        self.unary("one_hot", |x| {
            Bounds::OnFailure.around(x, classes, None, || x.f_one_hot(classes))
        })
    }
}
