//! The fields of a struct that is an axis, and the variants of an enum that is one.

use std::marker::PhantomData;

use half::{bf16, f16};

use super::{Axis, Const, Dim, Dyn, Shape, StaticDim};

/// A field of a struct that derives `Axis`.
#[diagnostic::on_unimplemented(
    message = "a field of type `{Self}` has no fixed length along an axis",
    note = "use a number, a `bool`, an array, or a struct with fields that derives `Axis`"
)]
pub trait Width {
    /// How many elements it is.
    const WIDTH: usize;

    /// The axis along it.
    type Axis: Dim;

    /// The axis along an array of `N` of it.
    type Times<const N: usize>: Dim;

    /// `Yes` if it is one number, else `No`.
    type IfSingle<Yes: Shape, No: Shape>: Shape;
}

/// A field that is one element, as a type parameter of a derived axis must be.
pub trait Single: 'static {}

macro_rules! singles {
    ($($single:ty)*) => {$(
        impl Single for $single {}
        #[diagnostic::do_not_recommend]
        impl Width for $single {
            const WIDTH: usize = 1;
            type Axis = Const<1>;
            type Times<const N: usize> = Const<N>;
            type IfSingle<Yes: Shape, No: Shape> = Yes;
        }
    )*};
}
singles!(bool u8 u16 u32 u64 usize i8 i16 i32 i64 isize f16 bf16 f32 f64);

impl<A: Width, const N: usize> Width for [A; N] {
    const WIDTH: usize = N * A::WIDTH;
    type Axis = A::Times<N>;
    type Times<const M: usize> = Dyn;
    type IfSingle<Yes: Shape, No: Shape> = No;
}

#[diagnostic::do_not_recommend]
impl<A: Axis<Size: StaticDim>> Width for A {
    const WIDTH: usize = A::SPEC.size.unwrap();
    type Axis = A;
    type Times<const N: usize> = Dyn;
    type IfSingle<Yes: Shape, No: Shape> = No;
}

/// A struct with fields that derives `Axis`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a struct with fields that derives `Axis`"
)]
pub trait Record: Axis {
    /// The name and the width of each field.
    const FIELDS: &'static [(&'static str, usize)];
}

/// An enum that derives `Axis`. Its variants are indices along it, in the order of their declaration.
pub trait Variants: Axis {
    /// The index of this variant.
    fn position(self) -> usize;
}

/// A field of a record axis, for [`Tensor::field`](crate::Tensor::field): `field!(Rgb.green)`.
#[macro_export]
macro_rules! field {
    ($($record:ident)::+ $(<$($argument:ty),*>)? . $name:tt) => {
        $crate::rules::Field::new(
            |record: &$($record)::+ $(<$($argument),*>)?| &record.$name,
            ::core::stringify!($name),
        )
    };
}

/// The field of the type `F` in the record `A`. [`field!`](crate::field!) makes it.
pub struct Field<A, F> {
    /// The position of its first element.
    pub(crate) start: usize,
    types: PhantomData<fn(&A) -> F>,
}

impl<A: Record, F> Field<A, F> {
    #[doc(hidden)]
    pub fn new(_: fn(&A) -> &F, name: &str) -> Self {
        let name = name.trim_start_matches("r#");
        let before = A::FIELDS.iter().take_while(|(other, _)| *other != name);
        Self { start: before.map(|(_, width)| width).sum(), types: PhantomData }
    }
}
