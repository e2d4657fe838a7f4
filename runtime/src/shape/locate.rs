//! Finding an axis of a shape, by position or by name.

use std::marker::PhantomData;

use super::tuple::{for_each_rank, tuple};
use super::{AnyShape, Axis, Dim, Dyn, Shape};

/// The axis at position `K`, as an argument: `x.sum_dim(At::<0>)`. `At::<-1>` is the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct At<const K: i64>;

/// The last axis, as an argument: `x.softmax(Last)`.
#[allow(non_upper_case_globals)]
pub const Last: At<-1> = At;

/// The axis named `A`, as an argument. [`axis`] makes it.
pub struct Named<A>(PhantomData<fn() -> A>);

/// The axis named `A`, as an argument: `x.mean_dim(axis::<Rgb>())`.
///
/// An axis that is a unit struct is its own value: `x.mean_dim(Batch)`.
pub const fn axis<A: Axis>() -> Named<A> {
    Named(PhantomData)
}

/// A shape with an axis at position `K`.
#[diagnostic::on_unimplemented(message = "shape `{Self}` has no axis at position {K}")]
pub trait AxisAt<const K: i64>: Shape {
    /// That axis.
    type Dim: Dim;
    /// The shape without it.
    type Without: Shape;
    /// The shape with `X` in its place.
    type With<X: Dim>: Shape;
}

/// A shape in which the argument `A`, a position or a name, finds the axis at position `K`.
#[diagnostic::on_unimplemented(
    message = "shape `{Self}` has no axis `{A}`",
    note = "give an axis by its name, as `Batch` or `axis::<Rgb>()`, or as `At::<0>` or `Last`"
)]
pub trait Has<A, const K: i64>: AxisAt<K> {}

#[diagnostic::do_not_recommend]
impl<S: AxisAt<K>, const K: i64> Has<At<K>, K> for S {}
#[diagnostic::do_not_recommend]
impl<S: HasName<A, K>, A: Axis, const K: i64> Has<Named<A>, K> for S {}
#[diagnostic::do_not_recommend]
impl<S: HasName<A, K>, A: Axis, const K: i64> Has<A, K> for S {}

/// A shape whose axis at position `K` is `A`.
pub trait HasName<A, const K: i64>: AxisAt<K> {}

/// A shape that can take a new axis, which will then be at position `K`.
#[diagnostic::on_unimplemented(message = "shape `{Self}` cannot take a new axis at position {K}")]
pub trait InsertAt<const K: i64>: Shape {
    /// The shape with `X` there.
    type With<X: Dim>: Shape;
}

impl<const K: i64> AxisAt<K> for AnyShape {
    type Dim = Dyn;
    type Without = Self;
    type With<X: Dim> = Self;
}

impl<const K: i64> InsertAt<K> for AnyShape {
    type With<X: Dim> = Self;
}

macro_rules! count {
    () => { 0 };
    ($first:ident $($rest:ident)*) => { 1 + count!($($rest)*) };
}

/// Implements the rules above at the gap between two lists of axes, and at every later gap.
macro_rules! positions {
    ([$($init:ident)*] $last:ident) => { positions!([] [$($init)* $last]); };
    ([$($before:ident)*] []) => { positions!(@insert [$($before)*] []); };
    ([$($before:ident)*] [$axis:ident $($after:ident)*]) => {
        positions!(@insert [$($before)*] [$axis $($after)*]);
        positions!(@axis { count!($($before)*) } [$($before)*] $axis [$($after)*]);
        positions!(@axis { -1 - count!($($after)*) } [$($before)*] $axis [$($after)*]);
        impl<$($before: Dim,)* $axis: Axis, $($after: Dim),*> HasName<$axis, { count!($($before)*) }>
            for ($($before,)* $axis, $($after,)*) {}
        positions!([$($before)* $axis] [$($after)*]);
    };
    (@axis $position:tt [$($before:ident)*] $axis:ident [$($after:ident)*]) => {
        #[diagnostic::do_not_recommend]
        impl<$($before: Dim,)* $axis: Dim, $($after: Dim),*> AxisAt<$position>
            for ($($before,)* $axis, $($after,)*)
        {
            type Dim = $axis;
            type Without = ($($before,)* $($after,)*);
            type With<X: Dim> = ($($before,)* X, $($after,)*);
        }
    };
    (@insert [$($before:ident)*] [$($after:ident)*]) => {
        positions!(@insert { count!($($before)*) } [$($before)*] [$($after)*]);
        positions!(@insert { -1 - count!($($after)*) } [$($before)*] [$($after)*]);
    };
    (@insert $position:tt [$($before:ident)*] [$($after:ident)*]) => {
        #[diagnostic::do_not_recommend]
        impl<$($before: Dim,)* $($after: Dim),*> InsertAt<$position> for ($($before,)* $($after,)*) {
            type With<X: Dim> = tuple!($($before)* X $($after)*);
        }
    };
}
positions!([] []);
for_each_rank!(positions);

/// A shape whose axes the tuple of arguments `Order` lists; they are at the positions `Found`.
#[diagnostic::on_unimplemented(
    message = "`{Order}` does not list the axes of shape `{Self}`",
    note = "give a tuple with one position or name for each axis"
)]
pub trait Permute<Order, Found: crate::sealed::Sealed>: Shape {
    /// The shape with its axes in that order.
    type Out: Shape;
    /// The positions of the listed axes.
    const POSITIONS: &'static [i64];
}

/// The positions that a `permute` found its arguments at.
pub struct Found<Positions>(Positions);

impl<Positions> crate::sealed::Sealed for Found<Positions> {}

macro_rules! permutations {
    ($([$($axis:ident $key:ident $k:ident),*])*) => {$(
        impl<$($axis: Dim, $key,)* $(const $k: i64),*> Permute<($($key,)*), Found<($(At<$k>,)*)>>
            for ($($axis,)*)
        where
            $(Self: Has<$key, $k>,)*
        {
            type Out = ($(<Self as AxisAt<$k>>::Dim,)*);
            const POSITIONS: &'static [i64] = &[$($k),*];
        }

        impl<$(const $k: i64),*> Permute<($(At<$k>,)*), Found<($(At<$k>,)*)>> for AnyShape {
            type Out = Self;
            const POSITIONS: &'static [i64] = &[$($k),*];
        }
    )*};
}

permutations! {
    [A P0 K0]
    [A P0 K0, B P1 K1]
    [A P0 K0, B P1 K1, C P2 K2]
    [A P0 K0, B P1 K1, C P2 K2, D P3 K3]
    [A P0 K0, B P1 K1, C P2 K2, D P3 K3, E P4 K4]
    [A P0 K0, B P1 K1, C P2 K2, D P3 K3, E P4 K4, F P5 K5]
    [A P0 K0, B P1 K1, C P2 K2, D P3 K3, E P4 K4, F P5 K5, G P6 K6]
    [A P0 K0, B P1 K1, C P2 K2, D P3 K3, E P4 K4, F P5 K5, G P6 K6, H P7 K7]
}
