//! How much of a derived axis each field takes.

use half::{bf16, f16};

use super::{Axis, Dim, StaticDim};

/// A field of a struct that derives `Axis`.
#[diagnostic::on_unimplemented(
    message = "a field of type `{Self}` has no fixed length along an axis",
    note = "use a number, a `bool`, an array, or a struct with fields that derives `Axis`"
)]
pub trait Width {
    /// How many elements it is.
    const WIDTH: usize;
}

/// A field that is one element, as a type parameter of a derived axis must be.
pub trait Single: 'static {}

macro_rules! singles {
    ($($single:ty)*) => {$(
        impl Single for $single {}
        #[diagnostic::do_not_recommend]
        impl Width for $single {
            const WIDTH: usize = 1;
        }
    )*};
}
singles!(bool u8 u16 u32 u64 usize i8 i16 i32 i64 isize f16 bf16 f32 f64);

impl<A: Width, const N: usize> Width for [A; N] {
    const WIDTH: usize = N * A::WIDTH;
}

#[diagnostic::do_not_recommend]
impl<A: Axis<Size: StaticDim>> Width for A {
    const WIDTH: usize = A::SPEC.size.unwrap();
}
