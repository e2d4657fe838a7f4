//! Element types.

pub use half::{bf16, f16};
use tch::Kind;

use crate::sealed::Sealed;

/// The element type of a tensor: a Rust number, `bool`, or [`AnyDType`].
pub trait DType:
    Sealed + Copy + std::fmt::Debug + Default + PartialEq + Send + Sync + Unpin + 'static
{
    /// tch's name for this dtype, or `None` if it is known only at run time.
    const KIND: Option<Kind>;

    /// What a model's cast to `T` makes of this dtype: `T` for a float, else itself.
    #[doc(hidden)]
    type Cast<T: Float>: DType;
}

/// A dtype that is a Rust type.
pub trait Elem: DType + tch::kind::Element {}

/// A floating-point dtype, or [`AnyDType`]. A model's `T: Float` parameter is what a cast replaces.
pub trait Float: DType {}

/// A dtype that is known only at run time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AnyDType;

impl Sealed for AnyDType {}
impl Float for AnyDType {}
impl DType for AnyDType {
    const KIND: Option<Kind> = None;
    type Cast<T: Float> = Self;
}

macro_rules! dtypes {
    ($cast:ty: $($dtype:ty => $kind:ident),*) => {$(
        impl Sealed for $dtype {}
        impl Elem for $dtype {}
        impl DType for $dtype {
            const KIND: Option<Kind> = Some(Kind::$kind);
            type Cast<T: Float> = $cast;
        }
    )*};
}

dtypes!(Self: bool => Bool, u8 => Uint8, i8 => Int8, i16 => Int16, i32 => Int, i64 => Int64);
dtypes!(T: f16 => Half, bf16 => BFloat16, f32 => Float, f64 => Double);

impl Float for f16 {}
impl Float for bf16 {}
impl Float for f32 {}
impl Float for f64 {}

/// Whether `kind` is one of the four dtypes that a model's cast changes.
pub(crate) fn is_float(kind: Kind) -> bool {
    matches!(kind, Kind::Half | Kind::BFloat16 | Kind::Float | Kind::Double)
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
