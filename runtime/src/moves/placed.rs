//! Where a type says that its values are.

use super::ToDevice;
use crate::device::{AnyDevice, Device};

/// The device that the type `M` is on.
pub type DeviceOf<M> = <M as OnDevice>::Device;

/// The devices of the type `M`, as a tuple.
pub type DevicesOf<M> = <M as OnDevices>::Devices;

/// A type whose device parameters are all the same.
pub trait OnDevice: ToDevice {
    /// That device. It is [`AnyDevice`] for a type that has no device parameter.
    type Device: Device;
}

impl<M: ToDevice<DeviceList<()>: Uniform>> OnDevice for M {
    type Device = <M::DeviceList<()> as Uniform>::Device;
}

/// A type with up to 12 device parameters, counting those of its sub-modules.
pub trait OnDevices: ToDevice {
    /// One device for each, in order: `(Cpu, Cuda<0>)` for `Pipe<Cpu, Cuda<0>>` or for
    /// `(Head<Cpu>, Head<Cuda<0>>)`.
    type Devices;
}

impl<M: ToDevice<DeviceList<()>: Flatten>> OnDevices for M {
    type Devices = <M::DeviceList<()> as Flatten>::Tuple;
}

/// Nested pairs of one device.
#[diagnostic::on_unimplemented(
    message = "this type is on more than one device",
    note = "`DevicesOf` names them all"
)]
pub trait Uniform {
    type Device: Device;
}

impl Uniform for () {
    type Device = AnyDevice;
}

impl<D: Device> Uniform for (D, ()) {
    type Device = D;
}

impl<D: Device, Rest> Uniform for (D, (D, Rest))
where
    (D, Rest): Uniform,
{
    type Device = D;
}

/// Nested pairs as a tuple.
pub trait Flatten {
    type Tuple;
}

impl Flatten for () {
    type Tuple = ();
}

macro_rules! nest {
    () => { () };
    ($first:ident $($rest:ident)*) => { ($first, nest!($($rest)*)) };
}

macro_rules! flatten {
    ($(($index:tt $a:ident $b:ident))*) => {
        impl<$($a),*> Flatten for nest!($($a)*) {
            type Tuple = ($($a,)*);
        }
    };
}
crate::tree::for_tuples!(flatten);
