//! Types whose parameters change by a rule, and the rule that replaces one device with another.

use std::marker::PhantomData;

use typenum::{B0, B1, Const, Eq, IsEqual, ToUInt, U};

use crate::device::{AnyDevice, CpuN, Cuda, Device, Mps, StaticDevice};
use crate::error::Result;
use crate::shape::{Dim, Shape};
use crate::transfer::{Copying, Request, Route, transfer};
use crate::tree::Rebuild;

/// The type that `Rule` makes of this one. A gather also looks at `Other`, the next shard's type.
pub trait Rewrite<Rule, Other = Self> {
    /// The rewritten type.
    type Out;
}

/// What a rule makes of a device parameter.
#[diagnostic::on_unimplemented(
    message = "the compiler cannot tell whether `{D}` is the device to replace",
    note = "name the result with `convert::<Target>()`, or widen the value with `erase_device()`"
)]
pub trait MapDevice<D> {
    /// The new device.
    type Out: Device;
}

/// What a rule makes of a `#[typetorch(batch)]` parameter.
pub trait MapBatch<A, Other> {
    /// The new axis.
    type Out: Dim;
}

/// What a rule makes of the shape of a tensor that is no struct's field.
pub trait MapShape<S, Other> {
    /// The new shape.
    type Out: Shape;
}

/// A type in which the device `A` can be replaced with `B`: the bound that generic code needs to
/// call [`replace_device`](crate::ToDevice::replace_device).
pub trait ReplaceDevice<A, B>: Sized {
    /// The type afterwards. If `A` is [`AnyDevice`], each device in it is too.
    type Out: Rebuild<Self>;
}

impl<A, B, M: Rewrite<Replace<A, B>, Out: Rebuild<M>>> ReplaceDevice<A, B> for M {
    type Out = <M as Rewrite<Replace<A, B>>>::Out;
}

pub(super) fn replace_device<A: Device, B: Device, M: ReplaceDevice<A, B>>(
    value: &M,
    from: A,
    to: B,
) -> Result<M::Out> {
    let route = Route::Replace { from: from.to_any(), to: to.to_any() };
    transfer(value, Request { route, ..Request::to(to, Copying::Always) })
}

/// The rule that `A` becomes `B`.
pub struct Replace<A, B>(PhantomData<(A, B)>);

impl<A, B, Axis: Dim> MapBatch<Axis, Axis> for Replace<A, B> {
    type Out = Axis;
}

impl<A, B, S: Shape> MapShape<S, S> for Replace<A, B> {
    type Out = S;
}

impl<A, B: Device, D: Device + Is<A, Answer: Choose>> MapDevice<D> for Replace<A, B> {
    type Out = <D::Answer as Choose>::Device<B, D>;
}

/// Whether two device types are the same: `B1`, `B0`, or `AnyDevice` if only a run can tell.
#[diagnostic::on_unimplemented(
    message = "the compiler cannot tell whether `{Self}` is `{Other}`, the device to replace",
    note = "name the result with `convert::<Target>()`, or widen the value with `erase_device()`"
)]
pub trait Is<Other> {
    type Answer;
}

impl<A> Is<A> for AnyDevice {
    type Answer = AnyDevice;
}

impl<D: StaticDevice> Is<AnyDevice> for D {
    type Answer = AnyDevice;
}

impl Is<Mps> for Mps {
    type Answer = B1;
}

macro_rules! indexed {
    ($($kind:ident, not $other:ident;)*) => {$(
        impl<const N: usize, const M: usize> Is<$kind<M>> for $kind<N>
        where
            Const<N>: ToUInt<Output: IsEqual<U<M>>>,
            Const<M>: ToUInt,
        {
            type Answer = Eq<U<N>, U<M>>;
        }

        impl<const N: usize, const M: usize> Is<$other<M>> for $kind<N> {
            type Answer = B0;
        }

        impl<const N: usize> Is<Mps> for $kind<N> {
            type Answer = B0;
        }

        impl<const N: usize> Is<$kind<N>> for Mps {
            type Answer = B0;
        }
    )*};
}

indexed! {
    CpuN, not Cuda;
    Cuda, not CpuN;
}

pub trait Choose {
    type Device<Yes: Device, No: Device>: Device;
}

impl Choose for B1 {
    type Device<Yes: Device, No: Device> = Yes;
}

impl Choose for B0 {
    type Device<Yes: Device, No: Device> = No;
}

impl Choose for AnyDevice {
    type Device<Yes: Device, No: Device> = AnyDevice;
}
