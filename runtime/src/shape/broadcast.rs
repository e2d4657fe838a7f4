//! The shape of an elementwise operation.

use super::table::NotOne;
use super::tuple::{Split, for_each_rank};
use super::{AnyShape, Axis, Const, Dim, Dyn, One, Shape};

/// Two axes that broadcast.
#[diagnostic::on_unimplemented(
    message = "cannot broadcast axis `{Self}` with axis `{R}`",
    label = "these shapes do not broadcast",
    note = "counting from the last, two axes must be equal, or one of them must be `One`",
    note = "`Const<1>` stretches to at most 1024; `.relabel()` makes it `One`, which has no limit"
)]
pub trait BroadcastDim<R> {
    /// The axis of the result.
    type Out: Dim;
}

/// Implements the rule `$rule` for each pair of axes.
macro_rules! pairs {
    ($rule:ident: $([$($generics:tt)*] $left:ty, $right:ty => $out:ty $({$($bounds:tt)*})?;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> $rule<$right> for $left $(where $($bounds)*)? {
            type Out = $out;
        }
    )*};
}
pub(super) use pairs;

// `Dyn` with `Const<N>` stays `Dyn`: were `N` 1, the result could have any length.
pairs! { BroadcastDim:
    [A: Dim] One, A => A;

    [const N: usize] Const<N>, Const<N> => Self;
    [const N: usize] Const<N>, One => Self;
    [const N: usize] Const<N>, Const<1> => Self { Const<N>: NotOne };
    [const N: usize] Const<1>, Const<N> => Const<N> { Const<N>: NotOne };
    [const N: usize] Const<N>, Dyn => Dyn;
    [const N: usize, A: Axis] Const<N>, A => A { A::Size: Covers<N> };

    [] Dyn, Dyn => Dyn;
    [] Dyn, One => Dyn;
    [const N: usize] Dyn, Const<N> => Dyn;
    [A: Axis] Dyn, A => <A as Dim>::Resized;

    [A: Axis] A, A => A;
    [A: Axis] A, One => A;
    [A: Axis] A, Dyn => <A as Dim>::Resized;
    [const N: usize, A: Axis] A, Const<N> => A { A::Size: Covers<N> };
}

/// The length of a named axis to which `Const<N>` broadcasts.
pub trait Covers<const N: usize> {}
impl Covers<1> for Dyn {}
impl<const N: usize> Covers<N> for Const<N> {}
impl<const N: usize> Covers<1> for Const<N> where Self: NotOne {}

/// Two shapes that broadcast, by NumPy's rule.
#[diagnostic::on_unimplemented(
    message = "cannot broadcast shape `{Self}` with shape `{R}`",
    note = "a generic shape broadcasts only with itself, `()` and `AnyShape`"
)]
pub trait Broadcast<R: Shape> {
    /// The shape of the result.
    type Out: Shape;
}

#[diagnostic::do_not_recommend]
impl<R: Shape> Broadcast<R> for () {
    type Out = R;
}

#[diagnostic::do_not_recommend]
impl<R: Shape> Broadcast<R> for AnyShape {
    type Out = AnyShape;
}

/// `(A,)` broadcast with this shape, said of this shape so that it can be a supertrait.
#[diagnostic::on_unimplemented(message = "cannot broadcast shape `({A},)` with shape `{Self}`")]
pub trait AfterVector<A> {
    type Out: Shape;
}

impl<A, R: Shape + AfterVector<A>> Broadcast<R> for (A,) {
    type Out = <R as AfterVector<A>>::Out;
}

impl<A: Dim> AfterVector<A> for () {
    type Out = (A,);
}

impl<A> AfterVector<A> for AnyShape {
    type Out = Self;
}

macro_rules! after_vector {
    ([$($init:ident)*] $last:ident) => {
        impl<$($init: Dim,)* $last, V: BroadcastDim<$last>> AfterVector<V> for ($($init,)* $last,) {
            type Out = ($($init,)* V::Out,);
        }
    };
}
for_each_rank!(after_vector);

macro_rules! broadcast {
    ([] $last:ident) => {};
    ([$($init:ident)*] $last:ident) => {
        #[diagnostic::do_not_recommend]
        impl<$($init: Dim,)* $last: Dim> Broadcast<()> for ($($init,)* $last,) {
            type Out = Self;
        }

        #[diagnostic::do_not_recommend]
        impl<$($init: Dim,)* $last: Dim> Broadcast<AnyShape> for ($($init,)* $last,) {
            type Out = AnyShape;
        }

        impl<$($init,)* $last, R: Split> Broadcast<R> for ($($init,)* $last,)
        where
            $last: BroadcastDim<R::Last>,
            ($($init,)*): Broadcast<R::Init>,
        {
            type Out = <<($($init,)*) as Broadcast<R::Init>>::Out as Shape>::Append<$last::Out>;
        }
    };
}
for_each_rank!(broadcast);
