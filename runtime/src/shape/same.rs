//! Axes and shapes that must agree, without broadcasting.

use std::ops::Add;

use super::broadcast::pairs;
use super::table::{ToConst, ToUnsigned};
use super::tuple::{Split, for_each_rank};
use super::{AnyShape, Axis, Const, Dim, Dyn, One, Shape};
use crate::sealed::Sealed;

/// Two axes that are equally long, or may be.
#[diagnostic::on_unimplemented(message = "axis `{Self}` does not match axis `{R}`")]
pub trait SameDim<R> {
    /// The more precisely known of the two.
    type Out: Dim;
}

pairs! { SameDim:
    [A: Dim] A, A => A;
    [const N: usize] Const<N>, Dyn => Const<N>;
    [const N: usize] Dyn, Const<N> => Const<N>;
    [] One, Dyn => One;
    [] Dyn, One => One;
    [] One, Const<1> => One;
    [] Const<1>, One => One;
    [A: Axis] A, Dyn => A;
    [A: Axis] Dyn, A => A;
    [const N: usize, A: Axis] A, Const<N> => A { A::Size: Becomes<Const<N>> };
    [const N: usize, A: Axis] Const<N>, A => A { A::Size: Becomes<Const<N>> };
}

/// Two shapes that are equal, or may be.
#[diagnostic::on_unimplemented(message = "shape `{Self}` does not match shape `{R}`")]
pub trait SameShape<R: Shape>: Sealed {}

#[diagnostic::do_not_recommend]
impl<S: Shape> SameShape<S> for AnyShape {}
#[diagnostic::do_not_recommend]
impl SameShape<AnyShape> for () {}
#[diagnostic::do_not_recommend]
impl SameShape<()> for () {}

/// A length that is sure to be the length `R`.
#[diagnostic::on_unimplemented(
    message = "cannot relabel an axis of length `{Self}` as one of length `{R}`",
    note = "`narrow_shape` checks a length at run time, and `reshape` changes it"
)]
pub trait Becomes<R> {}

#[diagnostic::do_not_recommend]
impl<const N: usize> Becomes<Const<N>> for Const<N> {}
#[diagnostic::do_not_recommend]
impl<A> Becomes<Dyn> for A {}

/// A shape whose every tensor also has the shape `R`.
#[diagnostic::on_unimplemented(
    message = "cannot relabel shape `{Self}` as `{R}`",
    note = "`narrow_shape` checks a shape at run time, and `reshape` changes it"
)]
pub trait Relabel<R: Shape>: Sealed {}

impl Relabel<()> for () {}

macro_rules! same {
    ([$($init:ident)*] $last:ident) => {
        #[diagnostic::do_not_recommend]
        impl<$($init: Dim,)* $last: Dim> SameShape<AnyShape> for ($($init,)* $last,) {}

        #[diagnostic::do_not_recommend]
        impl<$($init: Dim,)* $last: Dim, R: Split> SameShape<R> for ($($init,)* $last,)
        where
            $last: SameDim<R::Last>,
            ($($init,)*): SameShape<R::Init>,
        {
        }

        impl<$($init: Dim,)* $last: Dim, R: Split> Relabel<R> for ($($init,)* $last,)
        where
            $last::Size: Becomes<<R::Last as Dim>::Size>,
            ($($init,)*): Relabel<R::Init>,
        {
        }
    };
}
for_each_rank!(same);

/// The axes of two tensors that `cat` leaves as they are.
#[diagnostic::on_unimplemented(
    message = "cannot concatenate: the other axes are `{Self}` and `{R}`",
    label = "all axes but the joined one must match"
)]
pub trait Flush<R: Shape> {}

#[diagnostic::do_not_recommend]
impl<L: SameShape<R>, R: Shape> Flush<R> for L {}

/// Two axes that the compiler can work out to be `Out` when joined.
#[diagnostic::on_unimplemented(
    message = "cannot work out the length of axis `{Self}` joined with axis `{R}`",
    note = "`cat` adds fixed lengths up to 1024, and joins a run-time axis with itself or `Dyn`",
    note = "name a longer result with `cat_to(&other, axis, total!(N))`, or use `Tensor::cat_all`"
)]
pub trait Join<R, Out> {}

// `Out` is a parameter because rustc reports a failed projection in typenum's terms.
#[diagnostic::do_not_recommend]
impl<L: Dim, R: Dim, Out> Join<R, Out> for L where L::Size: JoinSizes<R::Size, L, R, Out> {}

/// [`Join`] for the axes `L` and `R`, whose lengths are `Self` and `Size`.
pub trait JoinSizes<Size, L, R, Out> {}

impl<L: SameDim<R>, R> JoinSizes<Dyn, L, R, L::Out> for Dyn {}
impl<const N: usize, L, R> JoinSizes<Const<N>, L, R, L> for Dyn {}
impl<const N: usize, L, R> JoinSizes<Dyn, L, R, R> for Const<N> {}

impl<const M: usize, const N: usize, L, R, Out> JoinSizes<Const<N>, L, R, Out> for Const<M>
where
    Const<M>: ToUnsigned,
    Const<N>: ToUnsigned,
    <Const<M> as ToUnsigned>::Out: Add<<Const<N> as ToUnsigned>::Out, Output: ToConst<Out = Out>>,
{
}
