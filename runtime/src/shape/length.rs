//! Lengths and indices as arguments, known at compile time or at run time.

use std::marker::PhantomData;

use super::check::InRange;
use super::width::Variants;
use super::{Const, Dim};
use crate::sealed::Token;

/// A new length for the axis `A`: a `usize`, or `Const::<N>` to keep it in the type.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a length",
    note = "give a `usize`, or `Const::<N>` to keep the length in the type"
)]
pub trait Length<A: Dim> {
    /// The axis with this length.
    type Out: Dim;

    #[doc(hidden)]
    fn get(self, _: Token) -> i64;
}

impl<A: Dim> Length<A> for usize {
    type Out = A::Resized;

    fn get(self, _: Token) -> i64 {
        saturate(self)
    }
}

impl<A: Dim, const N: usize> Length<A> for Const<N> {
    type Out = Self;

    fn get(self, _: Token) -> i64 {
        const { super::check::length(N, A::SPEC) };
        saturate(N)
    }
}

/// An index into the axis `A`: an integer, a variant of an enum axis, or [`at!`](crate::at!) to have the
/// compiler check it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an index",
    note = "give an `i32`, `i64` or `usize`, or `at!(N)` to have the compiler check it"
)]
pub trait Index<A: Dim> {
    #[doc(hidden)]
    fn get(self, _: Token) -> i64;
}

impl<A: Dim> Index<A> for i32 {
    fn get(self, _: Token) -> i64 {
        self.into()
    }
}

impl<A: Dim> Index<A> for i64 {
    fn get(self, _: Token) -> i64 {
        self
    }
}

impl<A: Dim> Index<A> for usize {
    fn get(self, _: Token) -> i64 {
        saturate(self)
    }
}

#[diagnostic::do_not_recommend]
impl<A: Variants> Index<A> for A {
    fn get(self, _: Token) -> i64 {
        saturate(self.position())
    }
}

impl<A: Dim, const I: i64> Index<A> for PhantomData<InRange<A, I>> {
    fn get(self, _: Token) -> i64 {
        I
    }
}

/// `size` for libtorch. One too large stays too large, where a cast would count from the end.
pub(crate) const fn saturate(size: usize) -> i64 {
    if size > i64::MAX as usize { i64::MAX } else { size as i64 }
}
