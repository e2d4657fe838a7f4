//! Shapes as tuples of axes.

use super::broadcast::Broadcast;
use super::{AxisSpec, Const, Dim, StaticDim};
use crate::dtype::DType;
use crate::sealed::Sealed;

/// A tuple of up to eight axes, or [`AnyShape`]. Write one with [`shape!`](crate::shape!).
///
/// ```
/// use typetorch::prelude::*;
///
/// fn rank<S: Shape>(x: &Tensor<S, f32, Cpu>) -> usize {
///     x.dim()
/// }
/// assert_eq!(rank(&Tensor::<shape![Batch, 3], _, _>::zeros_sized([5, 3], Cpu)), 2);
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a shape",
    note = "write up to eight axes as `shape![Batch, 784]`, or use `AnyShape`"
)]
pub trait Shape:
    Sealed
    + Broadcast<Self, Out = Self>
    + Broadcast<(), Out = Self>
    + Broadcast<AnyShape, Out = AnyShape>
    + Sized
    + 'static
{
    /// The axes, unless even their number is known only at run time.
    #[doc(hidden)]
    const AXES: Option<&'static [AxisSpec]>;

    /// This shape with `X` as a new last axis. A ninth axis makes it [`AnyShape`].
    type Append<X: Dim>: Shape;

    /// This shape with `X` as a new first axis. A ninth axis makes it [`AnyShape`].
    type Prepend<X: Dim>: Shape;

    /// `Yes` if the type says that there are no axes, else `No`.
    #[doc(hidden)]
    type IfScalar<Yes: DType, No: DType>: DType;
}

/// A shape whose every length is in its type.
#[diagnostic::on_unimplemented(
    message = "the lengths of shape `{Self}` are not in its type",
    note = "give the sizes at run time, as in `zeros_sized([32, 784], device)`, or use `zeros_like`"
)]
pub trait StaticShape: Shape {}

/// A shape with a last axis.
pub trait Split: Shape {
    /// The axes before the last.
    type Init: Shape;
    /// The last axis.
    type Last: Dim;
}

/// A shape that is known only at run time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AnyShape;

impl Sealed for AnyShape {}
impl Shape for AnyShape {
    const AXES: Option<&'static [AxisSpec]> = None;
    type Append<X: Dim> = Self;
    type Prepend<X: Dim> = Self;
    type IfScalar<Yes: DType, No: DType> = No;
}

/// The shape with these axes.
macro_rules! tuple {
    ($a:ident $b:ident $c:ident $d:ident $e:ident $f:ident $g:ident $h:ident $i:ident) => { $crate::AnyShape };
    ($($axis:ident)*) => { ($($axis,)*) };
}
pub(super) use tuple;

/// Calls `$each!([leading axes] last axis)` for every rank from 1 to 8.
macro_rules! for_each_rank {
    ($each:ident) => {
        $each!([] Z);
        $each!([A] Z);
        $each!([A B] Z);
        $each!([A B C] Z);
        $each!([A B C D] Z);
        $each!([A B C D E] Z);
        $each!([A B C D E F] Z);
        $each!([A B C D E F G] Z);
    };
}
pub(super) use for_each_rank;

macro_rules! shape_of {
    ($scalar:ident: $($axis:ident)*) => {
        impl<$($axis: Dim),*> Sealed for ($($axis,)*) {}
        impl<$($axis: StaticDim),*> StaticShape for ($($axis,)*) {}
        impl<$($axis: Dim),*> Shape for ($($axis,)*) {
            const AXES: Option<&'static [AxisSpec]> = Some(&[$($axis::SPEC),*]);
            type Append<X: Dim> = tuple!($($axis)* X);
            type Prepend<X: Dim> = tuple!(X $($axis)*);
            type IfScalar<Yes: DType, No: DType> = $scalar;
        }
    };
    ([$($init:ident)*] $last:ident) => {
        shape_of!(No: $($init)* $last);
        impl<$($init: Dim,)* $last: Dim> Split for ($($init,)* $last,) {
            type Init = ($($init,)*);
            type Last = $last;
        }
    };
}
shape_of!(Yes:);
for_each_rank!(shape_of);

macro_rules! aliases {
    ($($alias:ident: $($size:ident)*;)*) => {$(
        #[doc = concat!("The shape with the fixed lengths" $(, " `", stringify!($size), "`")*, ".")]
        pub type $alias<$(const $size: usize),*> = ($(Const<$size>,)*);
    )*};
}
aliases!(S1: A; S2: A B; S3: A B C; S4: A B C D; S5: A B C D E; S6: A B C D E F;
    S7: A B C D E F G; S8: A B C D E F G H;);
