//! Element types.

mod number;
pub(crate) mod promote;

pub use half::{bf16, f16};
pub use number::Number;
use tch::Kind;

use crate::device::Device;
use crate::sealed::Sealed;

/// The element type of a tensor: a Rust number, `bool`, or [`AnyDType`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a dtype",
    note = "the dtypes are bool, u8, i8, i16, i32, i64, f16, bf16, f32, f64 and `AnyDType`"
)]
pub trait DType:
    Sealed + Copy + std::fmt::Debug + Default + PartialEq + Send + Sync + Unpin + 'static
{
    /// tch's name for this dtype, or `None` if it is known only at run time.
    const KIND: Option<Kind>;

    /// The dtype of a quotient, of `exp` or of a product with an `f64`: `f32` unless a float.
    type Real: Float;

    /// The dtype of a product with an `i64`: `i64` for `bool`, else itself.
    type Number: Numeric;

    /// The dtype of a sum of elements: `i64` unless a float.
    type Sum: Numeric;

    /// What a model's cast to `T` makes of this dtype: `T` for a float, else itself.
    #[doc(hidden)]
    type Cast<T: Float>: DType;

    /// For `f64`, `D::DoesNotSupport<Self>`, which closes that type's circle.
    #[doc(hidden)]
    type IfF64<D: Device>;

    /// For an integer, `D::HasNoMatmulFor<Self>`, likewise.
    #[doc(hidden)]
    type IfInteger<D: Device>;
}

/// A dtype that is a Rust type.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a dtype whose elements Rust can hold",
    note = "the element types are bool, u8, i8, i16, i32, i64, f16, bf16, f32 and f64; \
            to read a tensor of a generic or dynamic dtype, `.cast::<f64>()` it first"
)]
pub trait Elem: DType + tch::kind::Element {}

/// Any dtype but `bool`.
#[diagnostic::on_unimplemented(
    message = "this operation needs numbers, but the dtype is `{Self}`",
    note = "convert the tensor with `.cast::<T>()`; masks combine with `&`, `|`, `^` and `!`"
)]
pub trait Numeric: DType<Number = Self> {}

/// A floating-point dtype, or [`AnyDType`]. A model's `T: Float` parameter is what a cast replaces.
///
/// ```
/// use typetorch::prelude::*;
///
/// fn halve<T: Float>(x: &Tensor<S1<2>, T, Cpu>) -> Tensor<S1<2>, T, Cpu> {
///     x * 0.5
/// }
/// assert_eq!(halve(&Tensor::<_, f64, _>::ones(Cpu)).to_array(), [0.5; 2]);
/// ```
#[diagnostic::on_unimplemented(
    message = "a floating-point dtype is needed here, but the dtype is `{Self}`",
    note = "the floats are f16, bf16, f32 and f64; convert a tensor with `.cast::<f32>()`"
)]
pub trait Float: Numeric<Real = Self, Sum = Self> {}

/// A dtype that is known only at run time. A constructor that is given no data makes it `f32`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AnyDType;

macro_rules! dtypes {
    ($($dtype:ty: $kind:expr, $real:ty, $number:ty, $sum:ty, $cast:ty, [$($class:ident)*] $f64:ty, $integer:ty;)*) => {$(
        impl Sealed for $dtype {}
        $(impl $class for $dtype {})*
        impl DType for $dtype {
            const KIND: Option<Kind> = $kind;
            type Real = $real;
            type Number = $number;
            type Sum = $sum;
            type Cast<T: Float> = $cast;
            type IfF64<D: Device> = $f64;
            type IfInteger<D: Device> = $integer;
        }
    )*};
}

dtypes! {
    //        KIND                  Real  Number Sum   Cast
    bool:     Some(Kind::Bool),     f32,  i64,   i64,  Self, [Elem] (), ();
    u8:       Some(Kind::Uint8),    f32,  Self,  i64,  Self, [Elem Numeric] (), D::HasNoMatmulFor<Self>;
    i8:       Some(Kind::Int8),     f32,  Self,  i64,  Self, [Elem Numeric] (), D::HasNoMatmulFor<Self>;
    i16:      Some(Kind::Int16),    f32,  Self,  i64,  Self, [Elem Numeric] (), D::HasNoMatmulFor<Self>;
    i32:      Some(Kind::Int),      f32,  Self,  i64,  Self, [Elem Numeric] (), D::HasNoMatmulFor<Self>;
    i64:      Some(Kind::Int64),    f32,  Self,  i64,  Self, [Elem Numeric] (), D::HasNoMatmulFor<Self>;
    f16:      Some(Kind::Half),     Self, Self,  Self, T,    [Elem Numeric Float] (), ();
    bf16:     Some(Kind::BFloat16), Self, Self,  Self, T,    [Elem Numeric Float] (), ();
    f32:      Some(Kind::Float),    Self, Self,  Self, T,    [Elem Numeric Float] (), ();
    f64:      Some(Kind::Double),   Self, Self,  Self, T,    [Elem Numeric Float] D::DoesNotSupport<Self>, ();
    AnyDType: None,                 Self, Self,  Self, Self, [Numeric Float] (), ();
}

/// The kind of a new tensor of dtype `T`.
pub(crate) fn kind_of<T: DType>() -> Kind {
    T::KIND.unwrap_or(Kind::Float)
}

/// Whether `kind` is one of the four dtypes that a model's cast changes.
pub(crate) fn is_float(kind: Kind) -> bool {
    matches!(kind, Kind::Half | Kind::BFloat16 | Kind::Float | Kind::Double)
}

pub(crate) fn is_float8(kind: Kind) -> bool {
    matches!(
        kind,
        Kind::Float8e4m3fn | Kind::Float8e4m3fnuz | Kind::Float8e5m2 | Kind::Float8e5m2fnuz
    )
}

pub(crate) fn is_complex(kind: Kind) -> bool {
    matches!(kind, Kind::ComplexHalf | Kind::ComplexFloat | Kind::ComplexDouble)
}

/// Whether autograd can follow a tensor of `kind`.
pub(crate) fn has_gradients(kind: Kind) -> bool {
    is_float(kind) || is_complex(kind)
}

/// `kind` as Rust spells it, for messages.
pub(crate) fn name(kind: Kind) -> String {
    match kind {
        Kind::Bool => "bool",
        Kind::Uint8 => "u8",
        Kind::Int8 => "i8",
        Kind::Int16 => "i16",
        Kind::Int => "i32",
        Kind::Int64 => "i64",
        Kind::Half => "f16",
        Kind::BFloat16 => "bf16",
        Kind::Float => "f32",
        Kind::Double => "f64",
        other => return format!("{other:?}"),
    }
    .into()
}
