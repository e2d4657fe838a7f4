//! Moves to a type that the caller names, which is all that a struct with bounds can do.

use super::query;
use super::replace::{ReplaceDevice, replace_device};
use crate::device::{AnyDevice, Device};
use crate::error::Result;
use crate::transfer::{Request, transfer};
use crate::tree::{Moves, Rebuild, Tree};

/// [`ToDevice::convert`](crate::ToDevice::convert) as a function. It also takes a container of
/// values that have only [`Convert`].
pub fn convert<Source, Target: Rebuild<Source>>(source: &Source) -> Result<Target> {
    transfer(source, Request { infer: true, ..Request::STAY })
}

/// What `#[derive(ToDevice)]` gives a struct whose bounds make its moved type inexpressible.
///
/// For `struct Residual<F: Layer>`, nothing says that `F` is still a `Layer` on every device. The
/// struct works as a field and has the methods here. With the bound on the `impl` instead, it gets
/// all of [`ToDevice`](crate::ToDevice).
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not implement `ToDevice`",
    note = "add `#[derive(ToDevice)]`; `Replicate` needs it as `Copy` needs `Clone`"
)]
pub trait Convert: Tree<Moves> + Sized {
    /// See [`ToDevice::convert`](crate::ToDevice::convert).
    fn convert<Target: Rebuild<Self>>(&self) -> Result<Target> {
        convert(self)
    }

    /// See [`ToDevice::replace_device`](crate::ToDevice::replace_device).
    fn replace_device<A: Device, B: Device>(
        &self,
        from: A,
        to: B,
    ) -> Result<<Self as ReplaceDevice<A, B>>::Out>
    where
        Self: ReplaceDevice<A, B>,
    {
        replace_device(self, from, to)
    }

    /// See [`ToDevice::device`](crate::ToDevice::device).
    fn device(&self) -> Result<Option<AnyDevice>> {
        query::device(self)
    }

    /// See [`ToDevice::devices`](crate::ToDevice::devices).
    #[track_caller]
    fn devices(&self) -> Vec<AnyDevice> {
        query::devices(self)
    }

    // These exist only to say why they cannot be called.

    #[doc(hidden)]
    fn to_device<Out>(&self, _: impl Sized) -> Result<Out>
    where
        Self: Unbounded<Out>,
    {
        unreachable!()
    }

    #[doc(hidden)]
    fn into_device<Out>(self, _: impl Sized) -> Result<Out>
    where
        Self: Unbounded<Out>,
    {
        unreachable!()
    }

    #[doc(hidden)]
    fn replicate<Out>(&self, _: impl Sized) -> Result<Out>
    where
        Self: Unbounded<Out>,
    {
        unreachable!()
    }

    #[doc(hidden)]
    fn to_dtype<T>(&self) -> Result<Self>
    where
        Self: Unbounded<T>,
    {
        unreachable!()
    }
}

/// Implemented for nothing.
#[diagnostic::on_unimplemented(
    message = "a bound on the struct `{Self}` makes its moved type inexpressible: put the bound on the `impl`",
    label = "the bound might not hold after the move",
    note = "write `struct Residual<F>` and `impl<F: Layer> Residual<F>`, or name the result with `convert::<Target>()`",
    note = "a parameter that no move should change can keep its bounds if it is marked `#[typetorch(fixed)]`"
)]
pub trait Unbounded<Out> {}

/// What `#[derive(Replicate)]` gives such a struct: only the check that it derives `ToDevice`.
pub trait ReplicateBounded: Convert {}
