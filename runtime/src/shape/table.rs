//! The sizes from 0 to 1024 as typenum numbers, for results that the compiler works out.
//!
//! typenum never shows in a tensor's type: go in through [`ToUnsigned`] and out through
//! [`ToConst`], in an impl marked `do_not_recommend`.

use typenum::{B0, B1, U0, U1, U1024, UInt, Unsigned};

use super::{Const, StaticDim};

/// A [`Const`] of at most 1024.
pub trait ToUnsigned {
    /// The same number in typenum.
    type Out: Unsigned;
}

/// A typenum number of at most 1024.
pub trait ToConst {
    /// The same number as a [`Const`].
    type Out: StaticDim;
}

/// A [`Const`] in the table, other than 1.
pub trait NotOne {}

macro_rules! entry {
    ($size:expr, $number:ty $(, $class:ident)?) => {
        $(impl $class for Const<{ $size }> {})?
        impl ToUnsigned for Const<{ $size }> {
            type Out = $number;
        }
        impl ToConst for $number {
            type Out = Const<{ $size }>;
        }
    };
}

/// Enters every number whose binary digits are `$size`'s and at most one more for each `*`.
macro_rules! extend {
    ($size:expr, $number:ty,) => {};
    ($size:expr, $number:ty, * $($more:tt)*) => {
        entry!(2 * $size, UInt<$number, B0>, NotOne);
        entry!(2 * $size + 1, UInt<$number, B1>, NotOne);
        extend!(2 * $size, UInt<$number, B0>, $($more)*);
        extend!(2 * $size + 1, UInt<$number, B1>, $($more)*);
    };
}

entry!(0, U0, NotOne);
entry!(1, U1);
extend!(1, U1, * * * * * * * * *);
entry!(1024, U1024, NotOne);
