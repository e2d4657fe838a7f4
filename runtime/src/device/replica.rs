//! The device that a data-parallel closure runs on.

use std::{fmt, marker::PhantomData};

use super::{AnyDevice, Device, Placement};
use crate::sealed::{Sealed, Token};

/// The device of one replica, inside the closure that [`DataParallel`](crate::DataParallel) runs.
///
/// Each call of the closure has its own `'id`, so the compiler refuses to mix its tensors with
/// another replica's, or with any from outside.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Replica<'id>(AnyDevice, PhantomData<fn(&'id ()) -> &'id ()>);

impl Sealed for Replica<'_> {}

#[diagnostic::do_not_recommend]
impl Device for Replica<'_> {
    const PLACEMENT: Placement = Placement::Scoped;
    type DoesNotSupport<T: crate::DType> = ();
    type HasNoMatmulFor<T: crate::DType> = ();

    fn to_any(self) -> AnyDevice {
        self.0
    }

    fn assume(device: AnyDevice, _: Token) -> Self {
        Self(device, PhantomData)
    }
}

impl fmt::Display for Replica<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Replica<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replica").field(&self.0).finish()
    }
}
