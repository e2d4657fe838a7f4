//! The shapes of matrix products.

use super::broadcast::Broadcast;
use super::same::SameDim;
use super::tuple::for_each_rank;
use super::{AnyShape, Dim, Shape};

/// The two axes that a matrix product sums over.
#[diagnostic::on_unimplemented(
    message = "cannot multiply matrices: the inner axes are `{Self}` and `{R}`",
    label = "the left side's last axis must match the right side's rows"
)]
pub trait Inner<R> {}

#[diagnostic::do_not_recommend]
impl<L: SameDim<R>, R> Inner<R> for L {}

/// A shape with at least two axes.
pub trait Matrix: Shape {
    /// The axes before the last two.
    type Stack: Shape;
    /// The last axis but one.
    type Rows: Dim;
    /// The last axis.
    type Columns: Dim;
}

/// A shape whose last two axes can be swapped.
#[diagnostic::on_unimplemented(message = "shape `{Self}` has fewer than two axes")]
pub trait Transpose: Shape {
    /// The shape with them swapped.
    type Out: Shape;
}

/// Two shapes that `matmul` accepts.
#[diagnostic::on_unimplemented(
    message = "cannot multiply matrices of shapes `{Self}` and `{R}`",
    note = "each side needs an axis, and the left side's last must match the right side's rows"
)]
pub trait Matmul<R: Shape>: Shape {
    /// The shape of the product.
    type Out: Shape;
}

impl Transpose for AnyShape {
    type Out = Self;
}

impl<R: Shape> Matmul<R> for AnyShape {
    type Out = Self;
}

impl<K: Dim + Inner<R::Rows>, R: Matrix> Matmul<R> for (K,) {
    type Out = <R::Stack as Shape>::Append<R::Columns>;
}

macro_rules! matrices {
    ($([$($stack:ident)*])*) => {$(
        impl<$($stack: Dim,)* M: Dim, K: Dim> Matrix for ($($stack,)* M, K) {
            type Stack = ($($stack,)*);
            type Rows = M;
            type Columns = K;
        }

        impl<$($stack: Dim,)* M: Dim, K: Dim> Transpose for ($($stack,)* M, K) {
            type Out = ($($stack,)* K, M);
        }

        impl<$($stack: Dim,)* M: Dim, K: Dim, R: Matrix> Matmul<R> for ($($stack,)* M, K)
        where
            K: Inner<R::Rows>,
            ($($stack,)*): Broadcast<R::Stack>,
        {
            type Out = <<<($($stack,)*) as Broadcast<R::Stack>>::Out as Shape>::Append<M>
                as Shape>::Append<R::Columns>;
        }
    )*};
}
matrices!([] [A] [A B] [A B C] [A B C D] [A B C D E] [A B C D E F]);

macro_rules! vectors {
    ([$($init:ident)*] $last:ident) => {
        impl<$($init: Dim,)* $last: Dim + Inner<K>, K: Dim> Matmul<(K,)> for ($($init,)* $last,) {
            type Out = ($($init,)*);
        }

        impl<$($init: Dim,)* $last: Dim> Matmul<AnyShape> for ($($init,)* $last,) {
            type Out = AnyShape;
        }
    };
}
for_each_rank!(vectors);
