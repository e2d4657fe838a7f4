//! The dtype of an operation on two tensors.

use super::{AnyDType, DType, Float, bf16, f16};
use crate::shape::Shape;

/// libtorch's promotion of a tensor of dtype `Self` and shape `L` with one of `U` and `R`.
///
/// A float outranks an integer, which outranks `bool`. Within one of these classes, a tensor with
/// axes outranks one without, and otherwise the result is the narrowest dtype that holds both.
#[diagnostic::on_unimplemented(
    message = "cannot combine dtype `{Self}` with dtype `{U}`",
    label = "a generic float combines only with itself, integers and `bool`",
    note = "convert one side with `.cast::<T>()`"
)]
pub trait Promote<U: DType, L: Shape, R: Shape>: DType {
    /// The dtype of the result.
    type Out: DType;
}

#[diagnostic::do_not_recommend]
impl<T: DType, L: Shape, R: Shape> Promote<T, L, R> for T {
    type Out = T;
}

macro_rules! promote {
    ($left:ty, $right:ty => $out:ty) => {
        #[diagnostic::do_not_recommend]
        impl<L: Shape, R: Shape> Promote<$right, L, R> for $left {
            type Out = $out;
        }
    };
}

/// Each dtype on the left wins against each on the right, whatever their shapes.
macro_rules! outranks {
    ([$($high:ty),*] > $lows:tt) => { $(outranks!($high > $lows);)* };
    ($high:ty > [$($low:ty),*]) => {$(
        promote!($high, $low => $high);
        promote!($low, $high => $high);
    )*};
}

outranks!([u8, i8, i16, i32, i64] > [bool]);
outranks!([AnyDType] > [f16, bf16, f32, f64]);

/// Any float, also a generic one, wins against each of these.
macro_rules! below_floats {
    ($($low:ty)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Float, L: Shape, R: Shape> Promote<$low, L, R> for T {
            type Out = T;
        }

        #[diagnostic::do_not_recommend]
        impl<T: Float, L: Shape, R: Shape> Promote<T, L, R> for $low {
            type Out = T;
        }
    )*};
}
below_floats!(bool u8 i8 i16 i32 i64);

/// Pairs of one class, with the dtype that holds both.
macro_rules! peers {
    ($($a:ty, $b:ty => $both:ty;)*) => {$(
        promote!($a, $b => L::IfScalar<R::IfScalar<$both, $b>, R::IfScalar<$a, $both>>);
        promote!($b, $a => L::IfScalar<R::IfScalar<$both, $a>, R::IfScalar<$b, $both>>);
    )*};
}

peers! {
    u8, i8 => i16;    u8, i16 => i16;   u8, i32 => i32;   u8, i64 => i64;
    i8, i16 => i16;   i8, i32 => i32;   i8, i64 => i64;
    i16, i32 => i32;  i16, i64 => i64;
    i32, i64 => i64;
    f16, bf16 => f32; f16, f32 => f32;  f16, f64 => f64;
    bf16, f32 => f32; bf16, f64 => f64;
    f32, f64 => f64;
}

/// Two dtypes that an operation without promotion, such as `matmul`, accepts together.
#[diagnostic::on_unimplemented(
    message = "tensors have different dtypes: `{Self}` and `{U}`",
    label = "convert one side with `.cast::<T>()`"
)]
pub trait SameDType<U: DType>: DType {
    /// The more precisely known of the two.
    type Out: DType;
}

#[diagnostic::do_not_recommend]
impl<T: DType> SameDType<T> for T {
    type Out = T;
}

#[diagnostic::do_not_recommend]
impl<T: super::Elem> SameDType<AnyDType> for T {
    type Out = T;
}

#[diagnostic::do_not_recommend]
impl<T: super::Elem> SameDType<T> for AnyDType {
    type Out = T;
}
