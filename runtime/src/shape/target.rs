//! The target of a reshape: a shape, and lengths for some of its run-time axes.
//!
//! `cargo check` evaluates a constant only in a pattern, and a pattern cannot depend on a generic
//! parameter. So [`to!`](crate::to!) asks a probe for the shapes to put in one: the real ones if they
//! surely have no such parameter, and else two that pass. `cargo build` checks the real ones always.

use std::marker::PhantomData;
use std::ops::Deref;

use super::check::Reshaped;
use super::plan::RANK;
use super::table::ToUnsigned;
use super::tuple::for_each_rank;
use super::{AnyShape, Batch, Const, Dyn, One};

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
/// fn split<B: Dim, const W: usize>(x: &Tensor<shape![B, { W }], f32, Cpu>, heads: usize) -> Vec<usize> {
///     x.reshape(to![B, Heads = heads, Dyn]).shape()
/// }
/// assert_eq!(split(&Tensor::<S2<2, 576>, _, _>::zeros(Cpu), 9), [2, 9, 64]);
/// ```
///
/// The compiler compares the numbers of elements, and refuses a target that has no one meaning: in
/// `cargo check` where it can, and for generic axes in `cargo build`.
#[macro_export]
macro_rules! to {
    // For each axis: its type, the same with `Dyn` for a number, whether it is given a length, and that.
    // Then whether there is a number, and a nested tuple that counts the names.
    (@[$([$axis:ty, $named:ty, $given:literal, $length:expr])*] $numbers:tt $names:tt) => {{
        use $crate::rules::__private as __p;
        struct Reshape<A, B>(A, B);
        impl<A: $crate::Shape, B: $crate::Shape> Reshape<A, B> {
            const OK: __p::Checked<A, B> = __p::check_reshape(__p::given(&[$($given),*]));
        }
        __p::Target::<_, ($($axis,)*), { __p::given(&[$($given),*]) }>::new::<($($named,)*), ($numbers, $names)>(
            |probe| match probe.shapes() {
                Reshape::<_, _>::OK => {}
            },
            &[$($length),*],
        )
    }};
    (@[$($done:tt)*] $numbers:tt $names:tt - 1 $(, $($rest:tt)*)?) => {
        $crate::to!(@[$($done)* [$crate::Dyn, $crate::Dyn, false, 0]] $numbers ($names,) $($($rest)*)?)
    };
    (@[$($done:tt)*] $numbers:tt $names:tt $size:literal $(, $($rest:tt)*)?) => {
        $crate::to!(@[$($done)* [$crate::Const<$size>, $crate::Dyn, false, 0]] ((),) $names $($($rest)*)?)
    };
    (@[$($done:tt)*] $numbers:tt $names:tt {$($size:tt)*} $(, $($rest:tt)*)?) => {
        $crate::to!(@[$($done)* [$crate::Const<{$($size)*}>, $crate::Const<{$($size)*}>, false, 0]] $numbers [$names; 0] $($($rest)*)?)
    };
    (@[$($done:tt)*] $numbers:tt $names:tt $axis:ty = $length:expr $(, $($rest:tt)*)?) => {
        $crate::to!(@[$($done)* [$axis, $axis, true, $length]] $numbers [$names; 0] $($($rest)*)?)
    };
    (@[$($done:tt)*] $numbers:tt $names:tt $axis:ty $(, $($rest:tt)*)?) => {
        $crate::to!(@[$($done)* [$axis, $axis, false, 0]] $numbers ($names,) $($($rest)*)?)
    };
    (@$($rest:tt)*) => {
        ::core::compile_error!(
            "an axis is a number, a `{ CONSTANT }`, a type such as `Batch`, or `Heads = length`"
        )
    };
    ($($axes:tt)*) => { $crate::to!(@[] () () $($axes)*) };
}

/// Says that shape `A` may be reshaped to `B`.
pub type Checked<A, B> = PhantomData<Reshaped<A, B>>;

/// The flags as bits, with the first as the lowest.
pub const fn given(flags: &[bool]) -> u32 {
    match flags {
        [] => 0,
        [first, rest @ ..] => *first as u32 | given(rest) << 1,
    }
}

/// What [`to!`](crate::to!) makes, for a reshape from the shape `A` to `B`. The bits of `GIVEN` mark the
/// axes that have a length.
pub struct Target<A, B, const GIVEN: u32> {
    pub(crate) lengths: [Option<usize>; RANK],
    shapes: Checked<A, B>,
}

impl<A, B, const GIVEN: u32> Target<A, B, GIVEN> {
    /// The function is never called. It is there for the compiler to check.
    #[inline]
    pub fn new<Named, Form>(_: fn(Probe<A, B, Named, Form>), lengths: &[usize]) -> Self {
        let length = |axis: usize| lengths.get(axis).copied().filter(|_| GIVEN >> axis & 1 == 1);
        Self { lengths: std::array::from_fn(length), shapes: PhantomData }
    }
}

impl<A, B, const GIVEN: u32> Clone for Target<A, B, GIVEN> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A, B, const GIVEN: u32> Copy for Target<A, B, GIVEN> {}

/// An axis or a shape that shows it has no generic parameter. A length over 1024 cannot.
pub trait Concrete {}

impl Concrete for Dyn {}
impl Concrete for One {}
impl Concrete for Batch {}
impl Concrete for AnyShape {}
impl Concrete for () {}
impl<const N: usize> Concrete for Const<N> where Self: ToUnsigned {}

/// A shape of fixed lengths, and of as many other axes as the nested tuple `Names` counts.
pub trait FixedBut<Names> {}

impl FixedBut<()> for () {}

/// An axis in [`FixedBut`], which leaves `Names` to be counted.
pub trait Counted<Names> {
    type Rest;
}

impl<const N: usize, Names> Counted<Names> for Const<N> {
    type Rest = Names;
}

impl<Names> Counted<(Names,)> for Dyn {
    type Rest = Names;
}

impl<A: super::Axis + Concrete, Names> Counted<(Names,)> for A {
    type Rest = Names;
}

macro_rules! probed {
    ([$($init:ident)*] $last:ident) => {
        impl<$($init: Concrete,)* $last: Concrete> Concrete for ($($init,)* $last,) {}

        impl<$($init,)* $last: Counted<Names>, Names> FixedBut<Names> for ($($init,)* $last,)
        where
            ($($init,)*): FixedBut<$last::Rest>,
        {
        }
    };
}
for_each_rank!(probed);

/// Gives the real shapes if both are [`Concrete`].
pub struct Probe<A, B, Named, Form>(NumbersProbe<A, B, Named, Form>);

/// Gives them if the target spells out in numbers all that the source has fixed. No generic length
/// could fit that, so the source's are numbers too.
pub struct NumbersProbe<A, B, Named, Form>(PhantomData<(A, B, Named, Form)>);

/// Gives shapes that pass.
pub struct Generic;

impl<A: Concrete, B, Named: Concrete, Form> Probe<A, B, Named, Form> {
    pub fn shapes(&self) -> Checked<A, B> {
        PhantomData
    }
}

impl<A: FixedBut<Names>, B, Named: Concrete, Names> NumbersProbe<A, B, Named, (((),), Names)> {
    pub fn shapes(&self) -> Checked<A, B> {
        PhantomData
    }
}

impl Generic {
    pub fn shapes(&self) -> Checked<AnyShape, AnyShape> {
        PhantomData
    }
}

impl<A, B, Named, Form> Deref for Probe<A, B, Named, Form> {
    type Target = NumbersProbe<A, B, Named, Form>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<A, B, Named, Form> Deref for NumbersProbe<A, B, Named, Form> {
    type Target = Generic;

    fn deref(&self) -> &Generic {
        &Generic
    }
}
