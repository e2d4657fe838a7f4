//! Copies of a value on several devices.

use super::ToDevice;
use crate::device::Device;
use crate::error::Result;
use crate::transfer::{Copying, Request, Transfer};
use crate::tree::Path;

/// A value that can be copied to several devices at once. Derive it beside [`ToDevice`].
///
/// ```
/// use typetorch::prelude::*;
///
/// #[derive(ToDevice, Replicate)]
/// struct Scale<D: Device>(Parameter<S1<3>, f32, D>);
///
/// let scale = Scale(Parameter::new(Tensor::ones(Cpu)));
/// let (a, b): (Scale<CpuN<1>>, Scale<CpuN<2>>) = scale.replicate((CpuN::<1>, CpuN::<2>))?;
/// let many: Vec<Scale<AnyDevice>> = scale.replicate(&[AnyDevice::Cpu(1), AnyDevice::Cpu(2)])?;
/// let (a, b): (Scale<Cpu>, Scale<CpuN<3>>) = (a, b).to_devices((Cpu, CpuN::<3>))?;
/// # Ok::<(), typetorch::Error>(())
/// ```
///
/// # Errors
/// As for [`ToDevice`]: if any copy fails, there are none.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not implement `Replicate`",
    note = "add `#[derive(Replicate)]` beside its `ToDevice`"
)]
pub trait Replicate: ToDevice {
    /// One independent copy for each device: a tuple for a tuple of devices, a `Vec` for a list.
    fn replicate<Ds: Devices>(&self, devices: Ds) -> Result<Ds::Copies<Self>> {
        devices.copies(self)
    }

    /// For a tuple of values: a copy of each on the device at the same position.
    fn to_devices<Ds: Pairwise<Self>>(&self, devices: Ds) -> Result<Ds::Out> {
        devices.pairwise(self)
    }
}

/// Several devices: a tuple of up to 12, each of its own type, or a slice, array or `Vec`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a list of devices",
    note = "give a tuple such as `(Cuda::<0>, Cuda::<1>)` or a slice of `AnyDevice`; one device is `(device,)`"
)]
pub trait Devices {
    /// A copy of `M` on each.
    type Copies<M: ToDevice>;

    #[doc(hidden)]
    fn copies<M: ToDevice>(self, value: &M) -> Result<Self::Copies<M>>;
}

/// A tuple with one device for each value in the tuple `Values`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not have one device for each value in `{Values}`",
    note = "`to_devices` takes a tuple of values to a tuple of devices of the same length"
)]
pub trait Pairwise<Values> {
    /// Each value on its device.
    type Out;

    #[doc(hidden)]
    fn pairwise(self, values: &Values) -> Result<Self::Out>;
}

macro_rules! lists {
    ($([$($generics:tt)*] $list:ty;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<D: Device, $($generics)*> Devices for $list {
            type Copies<M: ToDevice> = Vec<M::On<D>>;

            fn copies<M: ToDevice>(self, value: &M) -> Result<Self::Copies<M>> {
                copies(value, &self)
            }
        }
    )*};
}

/// Calls `$with!` on the kinds of list of devices `D`, as `[generics] type;` rows.
macro_rules! for_device_lists {
    ($with:ident) => {
        $with! {
            [] &[D];
            [] &Vec<D>;
            [] Vec<D>;
            [const N: usize] &[D; N];
            [const N: usize] [D; N];
        }
    };
}
pub(crate) use for_device_lists;

for_device_lists!(lists);

fn copies<M: ToDevice, D: Device>(
    value: &M,
    devices: &(impl AsRef<[D]> + ?Sized),
) -> Result<Vec<M::On<D>>> {
    let all = Transfer::default();
    let rebuild = |&device| all.rebuild(value, Request::to(device, Copying::Always));
    let mut copies = devices.as_ref().iter().map(rebuild).collect::<Result<Vec<M::On<D>>>>()?;
    all.finish(copies.iter_mut().map(|copy| copy as _))?;
    Ok(copies)
}

#[diagnostic::do_not_recommend]
impl Devices for () {
    type Copies<M: ToDevice> = ();

    fn copies<M: ToDevice>(self, _: &M) -> Result<()> {
        Ok(())
    }
}

macro_rules! tuple {
    ($(($index:tt $value:ident $device:ident))*) => {
        #[diagnostic::do_not_recommend]
        impl<$($device: Device),*> Devices for ($($device,)*) {
            type Copies<M: ToDevice> = ($(M::On<$device>,)*);

            fn copies<M: ToDevice>(self, value: &M) -> Result<Self::Copies<M>> {
                let all = Transfer::default();
                let mut copies: Self::Copies<M> =
                    ($(all.rebuild(value, Request::to(self.$index, Copying::Always))?,)*);
                all.finish([$(&mut copies.$index as _),*])?;
                Ok(copies)
            }
        }

        #[diagnostic::do_not_recommend]
        impl<$($value: ToDevice, $device: Device),*> Pairwise<($($value,)*)> for ($($device,)*) {
            type Out = ($($value::On<$device>,)*);

            fn pairwise(self, values: &($($value,)*)) -> Result<Self::Out> {
                let all = Transfer::default();
                let mut moved: Self::Out = ($(
                    all.rebuild_at(&values.$index, Request::to(self.$index, Copying::Always), &Path::ROOT.index($index), None)?,
                )*);
                all.finish([&mut moved as _])?;
                Ok(moved)
            }
        }
    };
}
crate::tree::for_tuples!(tuple);
