//! Constructors that need no data.

use std::ops::Range;

use tch::Kind;

use super::Tensor;
use super::call::{OrPanic, expect_shape};
use crate::deferred::{self, Distribution};
use crate::device::Device;
use crate::dtype::{self, DType, Float, Number, Numeric};
use crate::error::{Error, Result};
use crate::shape::length::saturate;
use crate::shape::plan::RANK;
use crate::shape::{Dim, Shape, StaticDim, StaticShape};
use crate::sys::inspect::Dims;
use crate::sys::{backend, number};

/// The lengths in `S`'s type.
#[inline]
pub(crate) fn static_sizes<S: StaticShape>() -> &'static [i64] {
    let (sizes, rank) = &const {
        let (axes, mut sizes, mut i) = (S::AXES.unwrap(), [0; RANK], 0);
        while i < axes.len() {
            sizes[i] = saturate(axes[i].size.unwrap());
            i += 1;
        }
        (sizes, axes.len())
    };
    &sizes[..*rank]
}

/// `sizes` for libtorch.
pub(crate) fn dims(sizes: impl AsRef<[usize]>) -> Dims {
    sizes.as_ref().iter().copied().map(saturate).collect()
}

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// Makes a tensor by `op`, if `sizes` are this shape's and `device` is present.
    #[inline]
    pub(crate) fn make<E: Into<Error>>(
        name: &str,
        sizes: &[i64],
        device: D,
        op: impl FnOnce(&[i64], (Kind, tch::Device)) -> Result<tch::Tensor, E>,
    ) -> Result<Self> {
        let (kind, device) = (dtype::kind_of::<T>(), device.to_any());
        let made = backend::require(device)
            .and_then(|()| expect_shape::<S>(sizes))
            .and_then(|()| op(sizes, (kind, device.into())).map_err(Into::into));
        made.map(|tensor| Self::assume(tensor, device)).map_err(|error| {
            let place = format!("in `{name}` of {sizes:?} {} on {device}", dtype::name(kind));
            error.reworded(|text| format!("{text}, {place}"))
        })
    }

    /// As [`make`](Self::make), for an `op` that needs no data, and so in an outline no memory.
    #[inline]
    pub(crate) fn fresh<E: Into<Error>>(
        name: &str,
        sizes: &[i64],
        device: D,
        op: impl FnOnce(&[i64], (Kind, tch::Device)) -> Result<tch::Tensor, E>,
    ) -> Result<Self> {
        crate::outline::making(|| Self::make(name, sizes, device, op))
    }
}

macro_rules! constructors {
    ($(
        $name:ident, $sized:ident, $try:ident, $like:ident($($argument:ident: $type:ty)?):
        $class:ident, $what:literal, $op:expr, $op_like:expr;
    )*) => {
        impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {$(
            #[doc = concat!("A tensor of ", $what, ", whose type gives its shape.")]
            #[inline]
            #[track_caller]
            pub fn $name($($argument: $type,)? device: D) -> Self
            where
                S: StaticShape,
                T: $class,
            {
                Self::fresh(stringify!($name), static_sizes::<S>(), device, $op).or_panic()
            }

            #[doc = concat!("A tensor of ", $what, ", given the length of every axis.")]
            #[track_caller]
            pub fn $sized(sizes: impl AsRef<[usize]>, $($argument: $type,)? device: D) -> Self
            where
                T: $class,
            {
                Self::$try(sizes, $($argument,)? device).or_panic()
            }

            #[doc = concat!("As [`", stringify!($sized), "`](Self::", stringify!($sized), "),")]
            /// with an error for wrong sizes, a missing device or too little memory.
            pub fn $try(sizes: impl AsRef<[usize]>, $($argument: $type,)? device: D) -> Result<Self>
            where
                T: $class,
            {
                Self::fresh(stringify!($name), &dims(sizes), device, $op)
            }

            #[doc = concat!("A tensor of ", $what, " with this one's shape, dtype and device.")]
            #[inline]
            #[track_caller]
            pub fn $like(&self $(, $argument: $type)?) -> Self
            where
                T: $class,
            {
                self.unary(stringify!($like), $op_like)
            }
        )*}
    };
}

constructors! {
    zeros, zeros_sized, try_zeros, zeros_like(): DType, "zeros",
        |sizes, options| tch::Tensor::f_zeros(sizes, options), |x| x.f_zeros_like();
    ones, ones_sized, try_ones, ones_like(): DType, "ones",
        |sizes, options| tch::Tensor::f_ones(sizes, options), |x| x.f_ones_like();
    full, full_sized, try_full, full_like(value: impl Into<Number>): DType, "copies of `value`",
        |sizes, options| number::full(sizes, value.into(), options),
        |x| number::full_like(x, value.into());
    rand, rand_sized, try_rand, rand_like(): Float, "uniform samples from 0 up to 1",
        |sizes, options| deferred::random(Distribution::Uniform { low: 0.0, high: 1.0 }, sizes, options),
        |x| x.f_rand_like();
    randn, randn_sized, try_randn, randn_like(): Float, "standard normal samples",
        |sizes, options| deferred::random(Distribution::Normal { std: 1.0 }, sizes, options),
        |x| x.f_randn_like();
    randint, randint_sized, try_randint, randint_like(range: Range<i64>): DType,
        "uniform samples from `range`",
        |sizes, options| tch::Tensor::f_randint_low(range.start, range.end, sizes, options),
        |x| x.f_randint_like_low_dtype(range.start, range.end);
}

impl<A: Dim, T: Numeric, D: Device> Tensor<(A,), T, D> {
    /// 0, 1, 2 and so on, for as long as the axis is.
    #[track_caller]
    pub fn arange(device: D) -> Self
    where
        A: StaticDim,
    {
        Self::arange_over(0..static_sizes::<(A,)>()[0], device)
    }

    /// The integers in `range`.
    #[track_caller]
    pub fn arange_over(range: Range<i64>, device: D) -> Self {
        Self::try_arange(range, device).or_panic()
    }

    /// As [`arange_over`](Self::arange_over), with an error for a wrong length, a missing device
    /// or too little memory.
    pub fn try_arange(range: Range<i64>, device: D) -> Result<Self> {
        let (start, end) = (range.start, range.end.max(range.start));
        let made = Self::make("arange", &[end.saturating_sub(start)], device, |_, options| {
            number::arange(start, end, options)
        })?;
        // libtorch counts the elements of a float range in `f64`, which rounds large bounds.
        Self::from_tch_on(made.into_tch(), device)
    }
}
