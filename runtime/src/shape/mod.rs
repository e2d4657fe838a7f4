//! Shapes, and the rules that compute one shape from others.

pub(crate) mod broadcast;
pub(crate) mod check;
mod dim;
mod last;
pub(crate) mod length;
pub(crate) mod locate;
pub(crate) mod matmul;
pub(crate) mod plan;
pub(crate) mod same;
mod spec;
pub(crate) mod table;
pub(crate) mod target;
pub(crate) mod text;
pub(crate) mod tuple;
pub(crate) mod width;

pub(crate) use dim::Answer;
pub use dim::{Axis, Batch, Const, Dim, Dyn, One, StaticDim};
pub use last::{EndsWith, LastAxis};
pub use locate::{At, Last, Named, axis};
pub(crate) use spec::{AxisSpec, admits};
pub(crate) use text::describe;
pub use tuple::{AnyShape, S1, S2, S3, S4, S5, S6, S7, S8, Shape, StaticShape};

/// A shape, written as its axes: `shape![Batch, 784]` is `(Batch, Const<784>)`.
///
/// A constant or a const parameter goes in braces. Rust's built-in derives refuse a macro in a
/// field's type, so write [`S2`] or a type alias there.
///
/// ```
/// use typetorch::prelude::*;
///
/// type Rows<B, const N: usize> = Tensor<shape![B, { N }], f32, Cpu>;
///
/// let x: Rows<Const<2>, 3> = Tensor::zeros(Cpu);
/// assert_eq!(x.shape(), [2, 3]);
/// ```
#[macro_export]
macro_rules! shape {
    (@[$($done:ty,)*]) => { ($($done,)*) };
    (@[$($done:ty,)*] $size:literal $(, $($rest:tt)*)?) => {
        $crate::shape!(@[$($done,)* $crate::Const<$size>,] $($($rest)*)?)
    };
    (@[$($done:ty,)*] {$($size:tt)*} $(, $($rest:tt)*)?) => {
        $crate::shape!(@[$($done,)* $crate::Const<{$($size)*}>,] $($($rest)*)?)
    };
    (@[$($done:ty,)*] $axis:ty $(, $($rest:tt)*)?) => {
        $crate::shape!(@[$($done,)* $axis,] $($($rest)*)?)
    };
    (@$($rest:tt)*) => {
        ::core::compile_error!("an axis is a number, a `{ CONSTANT }` or a type such as `Batch`")
    };
    ($($axes:tt)*) => { $crate::shape!(@[] $($axes)*) };
}
