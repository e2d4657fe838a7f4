//! The target of a reshape: a shape, and lengths for some of its run-time axes.

use std::marker::PhantomData;

use super::check::Reshaped;
use super::plan::RANK;

/// The target of [`reshape`](crate::Tensor::reshape), written as in [`shape!`](crate::shape!).
///
/// `Heads = n` gives a run-time axis its length, as a `usize`. `-1` stands for `Dyn`.
///
/// ```
/// use typetorch::prelude::*;
///
/// #[derive(Axis)]
/// struct Heads;
///
/// let (x, heads) = (Tensor::<shape![Batch, Dyn], f32, _>::zeros_sized([2, 576], Cpu), 9);
/// assert_eq!(x.reshape(to![Batch, Heads = heads, Dyn]).shape(), [2, 9, 64]);
/// ```
///
/// `cargo check` compares the numbers of elements, and refuses a target that has no one meaning.
/// Where an axis is generic it cannot, and says that the constant depends on a generic parameter:
/// use [`reshape_as`](crate::Tensor::reshape_as) or [`reshape_sized`](crate::Tensor::reshape_sized).
#[macro_export]
macro_rules! to {
    (@[$([$axis:ty, $given:literal, $length:expr])*]) => {{
        struct Reshape<A, B>(A, B);
        impl<A: $crate::Shape, B: $crate::Shape> Reshape<A, B> {
            const OK: $crate::rules::__private::Checked<A, B> =
                $crate::rules::__private::check_reshape(&[$($given),*]);
        }
        match ::core::marker::PhantomData {
            checked @ Reshape::<_, ($($axis,)*)>::OK => {
                $crate::rules::__private::Target::new(checked, &[$($given),*], &[$($length),*])
            }
        }
    }};
    (@[$($done:tt)*] - 1 $(, $($rest:tt)*)?) => {
        $crate::to!(@[$($done)* [$crate::Dyn, false, 0]] $($($rest)*)?)
    };
    (@[$($done:tt)*] $size:literal $(, $($rest:tt)*)?) => {
        $crate::to!(@[$($done)* [$crate::Const<$size>, false, 0]] $($($rest)*)?)
    };
    (@[$($done:tt)*] {$($size:tt)*} $(, $($rest:tt)*)?) => {
        $crate::to!(@[$($done)* [$crate::Const<{$($size)*}>, false, 0]] $($($rest)*)?)
    };
    (@[$($done:tt)*] $axis:ty = $length:expr $(, $($rest:tt)*)?) => {
        $crate::to!(@[$($done)* [$axis, true, $length]] $($($rest)*)?)
    };
    (@[$($done:tt)*] $axis:ty $(, $($rest:tt)*)?) => {
        $crate::to!(@[$($done)* [$axis, false, 0]] $($($rest)*)?)
    };
    (@$($rest:tt)*) => {
        ::core::compile_error!(
            "an axis is a number, a `{ CONSTANT }`, a type such as `Batch`, or `Heads = length`"
        )
    };
    ($($axes:tt)*) => { $crate::to!(@[] $($axes)*) };
}

/// Says that shape `A` may be reshaped to `B`.
pub type Checked<A, B> = PhantomData<Reshaped<A, B>>;

/// What [`to!`](crate::to!) makes, for a reshape from the shape `A` to `B`.
pub struct Target<A, B> {
    /// The length of each axis that was given one.
    pub(crate) lengths: [Option<usize>; RANK],
    _checked: Checked<A, B>,
}

impl<A, B> Target<A, B> {
    /// `lengths` counts for the axes that are `given`.
    #[inline]
    pub fn new(checked: Checked<A, B>, given: &[bool], lengths: &[usize]) -> Self {
        let length = |axis| given.get(axis).filter(|&&given| given).and(lengths.get(axis).copied());
        Self { lengths: std::array::from_fn(length), _checked: checked }
    }
}

impl<A, B> Clone for Target<A, B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A, B> Copy for Target<A, B> {}
