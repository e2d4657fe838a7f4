//! A number of any dtype.

use super::{bf16, f16};

/// A value to fill a tensor with. Every element type converts into it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    /// An integer, or a `bool` as 0 or 1.
    Integer(i64),
    /// A float.
    Real(f64),
}

macro_rules! conversions {
    ($variant:ident: $($element:ty)*) => {$(
        impl From<$element> for Number {
            #[inline]
            fn from(value: $element) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}
conversions!(Integer: bool u8 i8 i16 i32 i64);
conversions!(Real: f16 bf16 f32 f64);
