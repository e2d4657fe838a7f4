//! Shapes that are known by their last axis alone, as a layer knows its input.

use super::broadcast::{AfterVector, Broadcast, BroadcastDim};
use super::locate::AxisAt;
use super::same::SameDim;
use super::tuple::for_each_rank;
use super::{AnyShape, Dim, One};

/// A shape whose last axis is `I`, or may be at run time: what a layer for that axis accepts.
#[diagnostic::on_unimplemented(message = "the last axis of shape `{Self}` is not `{I}`")]
pub trait LastAxis<I: Dim>: AxisAt<-1> {
    /// This shape with `O` as its last axis.
    type WithLast<O: Dim>: EndsWith<O, WithLast<I> = Self::WithLast<I>>
        + LastAxis<O, WithLast<O> = Self::WithLast<O>>;
}

/// A shape whose last axis is `I`, for code that is generic over the axes before it.
///
/// It keeps its type when it meets a vector of `I`, its own `_keepdim(Last)`, or what two layers make
/// of it on the way to another width and back. So a norm and a residual block need no other bound:
///
/// ```
/// use typetorch::{nn::Linear, prelude::*};
///
/// fn block<S: EndsWith<Const<4>>>(
///     x: &Tensor<S, f32, Cpu>,
///     (up, down): &(Linear<4, 16, Cpu>, Linear<16, 4, Cpu>),
/// ) -> Tensor<S, f32, Cpu> {
///     let centred = x - x.mean_keepdim(Last);
///     x + down.forward(&up.forward(&centred).relu())
/// }
///
/// let x: Tensor<S3<5, 3, 4>, f32, Cpu> = Tensor::ones(Cpu);
/// assert_eq!(block(&x, &(Linear::new(Cpu), Linear::new(Cpu))).shape(), [5, 3, 4]);
/// ```
#[diagnostic::on_unimplemented(message = "the last axis of shape `{Self}` is not `{I}`")]
pub trait EndsWith<I: Dim>:
    AfterVector<I, Out = Self>
    + AxisAt<-1, With<One>: Broadcast<Self, Out = Self>>
    + LastAxis<I, WithLast<I>: Broadcast<Self, Out = Self>>
    + Broadcast<(I,), Out = Self>
    + Broadcast<<Self as AxisAt<-1>>::With<One>, Out = Self>
    + Broadcast<<Self as LastAxis<I>>::WithLast<I>, Out = Self>
{
}

#[diagnostic::do_not_recommend]
impl<I: Dim> LastAxis<I> for AnyShape {
    type WithLast<O: Dim> = Self;
}

#[diagnostic::do_not_recommend]
impl<I: Dim> EndsWith<I> for AnyShape {}

macro_rules! last_axis {
    ([$($init:ident)*] $last:ident) => {
        #[diagnostic::do_not_recommend]
        impl<$($init: Dim,)* $last: Dim + SameDim<I>, I: Dim> LastAxis<I> for ($($init,)* $last,) {
            type WithLast<O: Dim> = ($($init,)* O,);
        }

        #[diagnostic::do_not_recommend]
        impl<$($init: Dim,)* $last, I> EndsWith<I> for ($($init,)* $last,)
        where
            $last: Dim + SameDim<I> + Absorbs<I>,
            I: Dim + BroadcastDim<$last, Out = $last>,
        {
        }
    };
}
for_each_rank!(last_axis);

/// An axis that stays as it is when it broadcasts with `I`.
pub trait Absorbs<I>: BroadcastDim<I, Out = Self> {}

impl<A: BroadcastDim<I, Out = A>, I> Absorbs<I> for A {}
