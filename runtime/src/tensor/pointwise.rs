//! Elementwise functions, comparisons and masks.

use super::Tensor;
use super::call::{OrPanic, run};
use super::operand::{Operand, elementwise};
use crate::device::Device;
use crate::device::same::SameDevice;
use crate::dtype::promote::SameDType;
use crate::dtype::{DType, Float, Number, Numeric};
use crate::error::Result;
use crate::shape::Shape;
use crate::shape::broadcast::Broadcast;
use crate::shape::same::SameShape;
use crate::sys::number;

macro_rules! functions {
    ($($class:ident => $out:ty { $($name:ident: $op:expr, $doc:literal;)* })*) => {
        impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {$($(
            #[doc = $doc]
            #[inline]
            #[track_caller]
            pub fn $name(&self) -> Tensor<S, $out, D>
            where
                T: $class,
            {
                self.unary(stringify!($name), $op)
            }
        )*)*}
    };
}

functions! {
    DType => T {
        sign: |x| x.f_sign(), "-1, 0 or 1, by the sign of each element.";
    }
    DType => bool {
        is_nan: |x| x.f_isnan(), "Whether each element is not a number.";
        is_finite: |x| x.f_isfinite(), "Whether each element is neither infinite nor NaN.";
    }
    DType => T::Real {
        reciprocal: |x| x.f_reciprocal(), "1 divided by each element.";
        exp: |x| x.f_exp(), "e to the power of each element.";
        log: |x| x.f_log(), "The natural logarithm of each element.";
        sqrt: |x| x.f_sqrt(), "The square root of each element.";
        rsqrt: |x| x.f_rsqrt(), "1 divided by the square root of each element.";
        sin: |x| x.f_sin(), "The sine of each element.";
        cos: |x| x.f_cos(), "The cosine of each element.";
        erf: |x| x.f_erf(), "The error function of each element.";
        tanh: |x| x.f_tanh(), "The hyperbolic tangent of each element.";
        sigmoid: |x| x.f_sigmoid(), "The logistic function of each element.";
    }
    Numeric => T {
        abs: |x| x.f_abs(), "The absolute value of each element.";
        square: |x| x.f_square(), "The square of each element.";
        floor: |x| x.f_floor(), "Each element rounded down.";
        ceil: |x| x.f_ceil(), "Each element rounded up.";
        round: |x| x.f_round(), "Each element rounded to the nearest integer, and a tie to even.";
        relu: |x| x.f_relu(), "Each element, or 0 if it is negative.";
    }
    Float => T {
        gelu: |x| x.f_gelu("none"), "The Gaussian error linear unit.";
        gelu_tanh: |x| x.f_gelu("tanh"), "GELU in the tanh approximation that GPT-2 uses.";
        silu: |x| x.f_silu(), "Each element times its sigmoid, also called swish.";
        elu: |x| x.f_elu(), "The exponential linear unit.";
        mish: |x| x.f_mish(), "Each element times the tanh of its softplus.";
        softplus: |x| x.f_softplus(), "`log(1 + exp(x))`, without overflow.";
        log_sigmoid: |x| x.f_log_sigmoid(), "The logarithm of the sigmoid, without underflow.";
    }
}

macro_rules! comparisons {
    ($($name:ident: $tensor:ident, $number:ident, $relation:literal;)*) => {
        impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {$(
            #[doc = concat!("Whether each element is ", $relation, " `other`, with broadcasting.")]
            #[inline]
            #[track_caller]
            pub fn $name<R: Operand<S, T, D>>(&self, other: R) -> Tensor<R::Shape, bool, R::Device> {
                self.combine(stringify!($name), &other, None, |a, b| a.$tensor(b), number::$number)
                    .or_panic()
            }
        )*}
    };
}

comparisons! {
    eq: f_eq_tensor, eq, "equal to";
    ne: f_ne_tensor, ne, "different from";
    lt: f_lt_tensor, lt, "less than";
    le: f_le_tensor, le, "at most";
    gt: f_gt_tensor, gt, "greater than";
    ge: f_ge_tensor, ge, "at least";
}

macro_rules! promoting {
    ($($name:ident: $tensor:ident, $number:ident, $doc:literal;)*) => {
        impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {$(
            #[doc = $doc]
            #[inline]
            #[track_caller]
            pub fn $name<R: Operand<S, T, D>>(&self, other: R) -> Tensor<R::Shape, R::DType, R::Device>
            where
                T: Numeric,
            {
                self.combine(stringify!($name), &other, None, |a, b| a.$tensor(b), number::$number)
                    .or_panic()
            }
        )*}
    };
}

promoting! {
    pow: f_pow, pow, "Each element to the power of `other`, with broadcasting.";
    maximum: f_maximum, at_least, "The larger of each element and `other`, with broadcasting.";
    minimum: f_minimum, at_most, "The smaller of each element and `other`, with broadcasting.";
}

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// Each element, limited to the range from `min` to `max`: two `f64`s or two `i64`s.
    #[track_caller]
    pub fn clamp<N>(&self, min: N, max: N) -> Tensor<S, N::DType, D>
    where
        T: Numeric,
        N: Operand<S, T, D> + Into<Number>,
    {
        self.unary("clamp", |x| number::clamp(x, min.into(), max.into()))
    }

    /// Each element, multiplied by `slope` if it is negative.
    #[track_caller]
    pub fn leaky_relu(&self, slope: f64) -> Self
    where
        T: Float,
    {
        self.unary("leaky_relu", |x| -> Result<_> {
            Ok(x.f_where_self(&number::gt(x, 0.into())?, &number::mul(x, slope.into())?)?)
        })
    }

    /// PyTorch's `where`: each element where `mask` is true, and `other` elsewhere. All three
    /// broadcast.
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn where_<M: Shape, B: SameDType<bool>, E: Device, R>(
        &self,
        mask: &Tensor<M, B, E>,
        other: R,
    ) -> Tensor<<R::Shape as Broadcast<M>>::Out, R::DType, <R::Device as SameDevice<E>>::Out>
    where
        R: Operand<S, T, D, Shape: Broadcast<M>, Device: SameDevice<E>>,
    {
        self.combine(
            "where_",
            &other,
            Some(&mask.handle),
            |a, b| a.f_where_self(mask.as_tch(), b),
            |a, b| number::where_else(mask.as_tch(), a, b),
        )
        .or_panic()
    }

    /// `value` where `mask` is true, and each element elsewhere, with broadcasting.
    #[track_caller]
    pub fn masked_fill<M: Shape, B: SameDType<bool>, E: Device>(
        &self,
        mask: &Tensor<M, B, E>,
        value: impl Into<Number>,
    ) -> Tensor<<S as Broadcast<M>>::Out, T, D::Out>
    where
        S: Broadcast<M>,
        D: SameDevice<E>,
    {
        let op = || number::masked_fill(self.as_tch(), mask.as_tch(), value.into());
        elementwise("masked_fill", &[&self.handle, &mask.handle], op).or_panic()
    }

    /// Whether the two tensors have the same shape and the same elements.
    #[track_caller]
    pub fn equal<R: Shape, U: DType, E: Device>(&self, other: &Tensor<R, U, E>) -> bool
    where
        S: SameShape<R>,
        D: SameDevice<E>,
    {
        let op = || Ok(self.as_tch().f_equal(other.as_tch())?);
        run("equal", &[&self.handle, &other.handle], op).or_panic()
    }
}
