//! Operations that summarise an axis or a whole tensor.

use super::Tensor;
use super::call::{OrPanic, run};
use super::index::expect_span;
use crate::device::Device;
use crate::dtype::{DType, Float, Numeric};
use crate::sealed::Token;
use crate::shape::length::Length;
use crate::shape::locate::Has;
use crate::shape::{One, Shape};

macro_rules! reductions {
    ($(
        $all:ident, $along:ident, $keep:ident: $class:ident => $out:ty, $what:literal,
        $op_all:expr, $op_along:expr;
    )*) => {
        impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {$(
            #[doc = concat!($what, ", over the whole tensor.")]
            #[inline]
            #[track_caller]
            pub fn $all(&self) -> Tensor<(), $out, D>
            where
                T: $class,
            {
                self.unary(stringify!($all), $op_all)
            }

            reductions!(@along $along, $class, $out, $op_along, false, S::Without,
                concat!($what, ", along `axis`, which the result lacks."));
            reductions!(@along $keep, $class, $out, $op_along, true, S::With<One>,
                concat!($what, ", along `axis`, which becomes [`One`]."));
        )*}
    };
    (@along $name:ident, $class:ident, $out:ty, $op:expr, $keep:expr, $shape:ty, $doc:expr) => {
        #[doc = $doc]
        #[inline]
        #[track_caller]
        pub fn $name<A, const K: i64>(&self, _axis: A) -> Tensor<$shape, $out, D>
        where
            S: Has<A, K>,
            T: $class,
        {
            let op: fn(&tch::Tensor, i64, bool) -> super::call::Raw = $op;
            self.unary(stringify!($name), |x| op(x, K, $keep))
        }
    };
}

reductions! {
    sum, sum_dim, sum_keepdim: DType => T::Sum, "The sum",
        |x| x.f_sum(None), |x, axis, keep| x.f_sum_dim_intlist(axis, keep, None);
    mean, mean_dim, mean_keepdim: Float => T, "The mean",
        |x| x.f_mean(None), |x, axis, keep| x.f_mean_dim(axis, keep, None);
    var, var_dim, var_keepdim: Float => T, "The variance, with Bessel's correction",
        |x| x.f_var(true), |x, axis, keep| x.f_var_dim(axis, true, keep);
    max, max_dim, max_keepdim: DType => T, "The largest element",
        |x| x.f_max(), |x, axis, keep| x.f_amax(axis, keep);
    min, min_dim, min_keepdim: DType => T, "The smallest element",
        |x| x.f_min(), |x, axis, keep| x.f_amin(axis, keep);
    argmax, argmax_dim, argmax_keepdim: Numeric => i64, "The index of the first largest element",
        |x| x.f_argmax(None, false), |x, axis, keep| x.f_argmax(axis, keep);
    argmin, argmin_dim, argmin_keepdim: Numeric => i64, "The index of the first smallest element",
        |x| x.f_argmin(None, false), |x, axis, keep| x.f_argmin(axis, keep);
    // For `u8`, libtorch answers in `u8`.
    all, all_dim, all_keepdim: DType => bool, "Whether no element is false or zero",
        |x| x.f_all()?.f_to_kind(tch::Kind::Bool),
        |x, axis, keep| x.f_all_dim(axis, keep)?.f_to_kind(tch::Kind::Bool);
    any, any_dim, any_keepdim: DType => bool, "Whether some element is neither false nor zero",
        |x| x.f_any()?.f_to_kind(tch::Kind::Bool),
        |x, axis, keep| x.f_any_dim(axis, keep)?.f_to_kind(tch::Kind::Bool);
}

macro_rules! scans {
    ($($name:ident: $class:ident => $out:ty, $op:ident, $doc:literal;)*) => {
        impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {$(
            #[doc = $doc]
            #[inline]
            #[track_caller]
            pub fn $name<A, const K: i64>(&self, _axis: A) -> Tensor<S, $out, D>
            where
                S: Has<A, K>,
                T: $class,
            {
                self.unary(stringify!($name), |x| x.$op(K, None))
            }
        )*}
    };
}

scans! {
    softmax: Float => T, f_softmax, "Probabilities that sum to 1 along `axis`.";
    log_softmax: Float => T, f_log_softmax, "The logarithm of the softmax, without underflow.";
    cumsum: DType => T::Sum, f_cumsum, "The running sum along `axis`.";
}

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// The `count` largest elements along `axis`, largest first, and their indices.
    ///
    /// `count` is a `usize`, or `Const::<N>` to keep it in the type.
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn topk<A, const K: i64, L: Length<S::Dim>>(
        &self,
        _axis: A,
        count: L,
    ) -> (Tensor<S::With<L::Out>, T, D>, Tensor<S::With<L::Out>, i64, D>)
    where
        S: Has<A, K>,
        T: Numeric,
    {
        let (count, device) = (count.get(Token), self.handle.device);
        let (values, indices) = run("topk", &[&self.handle], || {
            let top = self.as_tch().f_topk(count, K, true, true);
            top.map_err(|error| {
                expect_span(&self.handle, K, 0, count).err().unwrap_or(error.into())
            })
        })
        .or_panic();
        (Tensor::assume(values, device), Tensor::assume(indices, device))
    }
}
