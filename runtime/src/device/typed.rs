//! The `Device` trait, and the devices that a type can name.

use std::{fmt, hash::Hash};

use super::AnyDevice;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::sealed::Sealed;

/// Where a tensor lives: [`Cpu`](type@Cpu), [`CpuN`], [`Cuda`], [`Mps`] or [`AnyDevice`].
///
/// A device is both a type and a value: `Tensor<S, T, Cuda<0>>` is made by `Tensor::zeros(Cuda::<0>)`.
///
/// ```
/// use typetorch::prelude::*;
///
/// fn zeros<D: Device>(device: D) -> Tensor<S1<3>, f32, D> {
///     Tensor::zeros(device)
/// }
/// assert_eq!(zeros(CpuN::<1>).device().to_any(), AnyDevice::Cpu(1));
/// ```
///
/// # Errors
/// Naming a device never fails. A move to one that is missing is an
/// [`Unavailable`](crate::ErrorKind::Unavailable) error that gives the cause, and a constructor panics with it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a device",
    note = "the devices are `Cpu`, `CpuN<N>`, `Cuda<N>`, `Mps` and `AnyDevice`; \
            a type parameter needs the bound `D: Device`"
)]
pub trait Device:
    Sealed + Copy + Eq + Hash + fmt::Debug + fmt::Display + Send + Sync + Unpin
{
    /// What the type says about the device.
    #[doc(hidden)]
    const PLACEMENT: Placement;

    /// A type unless the device has no tensors of `T`. Working it out then never ends, which the compiler
    /// reports where both are written out. Generic code never works it out, and so still compiles.
    #[doc(hidden)]
    type DoesNotSupport<T: DType>;

    /// The same for a matrix product of `T`.
    #[doc(hidden)]
    type HasNoMatmulFor<T: DType>;

    /// This device as a run-time value.
    fn to_any(self) -> AnyDevice;

    /// The value of this type for `device`, which the caller has checked against `PLACEMENT`.
    #[doc(hidden)]
    fn assume(device: AnyDevice, _: crate::sealed::Token) -> Self;
}

/// A device whose type alone says which it is: all but [`AnyDevice`].
pub trait StaticDevice: Device + Default + 'static {}

/// What a device type says about where its tensors are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Always on this device.
    Fixed(AnyDevice),
    /// Anywhere: tensors of this type may differ, and are compared at run time.
    Dynamic,
    /// On one device that only a value of the type can name, as inside a replica's closure.
    Scoped,
}

/// Logical CPU device `N`.
///
/// All of them use the same memory and cores, but a move between two really copies and their
/// tensors do not mix. Code for several devices therefore runs, and is tested, without a GPU.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct CpuN<const N: usize>;

/// The CPU: logical CPU device 0.
pub type Cpu = CpuN<0>;

/// The value of the type [`Cpu`](type@Cpu).
#[allow(non_upper_case_globals)]
pub const Cpu: Cpu = CpuN;

/// CUDA card `N`. A ROCm build of libtorch addresses AMD cards the same way.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Cuda<const N: usize>;

/// Apple's GPU, through Metal Performance Shaders.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Mps;

macro_rules! static_devices {
    ($([$($generics:tt)*] $device:ty => $value:expr, $tensors:ty, $products:ty;)*) => {$(
        impl<$($generics)*> Sealed for $device {}
        impl<$($generics)*> StaticDevice for $device {}

        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Device for $device {
            const PLACEMENT: Placement = Placement::Fixed($value);
            type DoesNotSupport<T: DType> = $tensors;
            type HasNoMatmulFor<T: DType> = $products;

            fn to_any(self) -> AnyDevice {
                $value
            }

            fn assume(_: AnyDevice, _: crate::sealed::Token) -> Self {
                Self
            }
        }

        impl<$($generics)*> From<$device> for tch::Device {
            fn from(device: $device) -> Self {
                device.to_any().into()
            }
        }

        impl<$($generics)*> TryFrom<AnyDevice> for $device {
            type Error = Error;

            fn try_from(device: AnyDevice) -> Result<Self> {
                if device == $value {
                    return Ok(Self);
                }
                Err(Error::between($value.to_any(), device, format!("expected {}, found {device}", $value)))
            }
        }

        impl<$($generics)*> fmt::Display for $device {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.to_any(), f)
            }
        }

        impl<$($generics)*> fmt::Debug for $device {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.to_any(), f)
            }
        }
    )*};
}

static_devices! {
    [const N: usize] CpuN<N> => AnyDevice::Cpu(N), (), ();
    [const N: usize] Cuda<N> => AnyDevice::Cuda(N), (), T::IfInteger<Self>;
    [] Mps => AnyDevice::Mps, T::IfF64<Self>, ();
}

impl<D: StaticDevice> From<D> for AnyDevice {
    fn from(device: D) -> Self {
        device.to_any()
    }
}

impl Sealed for AnyDevice {}

#[diagnostic::do_not_recommend]
impl Device for AnyDevice {
    const PLACEMENT: Placement = Placement::Dynamic;
    type DoesNotSupport<T: DType> = ();
    type HasNoMatmulFor<T: DType> = ();

    fn to_any(self) -> AnyDevice {
        self
    }

    fn assume(device: AnyDevice, _: crate::sealed::Token) -> Self {
        device
    }
}
