//! From a device value to a device type.

use crate::device::{AnyDevice, StaticDevice};
use crate::error::{Error, ErrorKind};

/// Runs typed code on a device that is chosen at run time.
///
/// The body is compiled once for each of `Cpu`, `CpuN<1>`, `Cuda<0>`, `Cuda<1>` and `Mps`, and once
/// for `AnyDevice`, which serves every other device. So it has to be right for all of them, and
/// sees the device as generic code does. Mixing its tensors with those of a fixed device does not
/// compile, and what one device lacks is an error only if the body runs there. The body is no closure:
/// `?` and `return` leave the enclosing function.
///
/// ```
/// use typetorch::prelude::*;
///
/// fn run<D: Device>(device: D) -> String {
///     format!("running on {device}")
/// }
///
/// println!("{}", with_device!(select_device(), |device| run(device)));
/// ```
///
/// With a list of device types, the body is compiled for only those, and may rely on
/// [`StaticDevice`](crate::StaticDevice). The result is then an error for any other device.
///
/// ```
/// # use typetorch::prelude::*;
/// fn name<D: StaticDevice>(_: D) -> String {
///     D::default().to_string()
/// }
///
/// assert_eq!(with_device!(AnyDevice::Cpu(2), [Cpu, CpuN<2>], |device| name(device))?, "cpu:2");
/// assert!(with_device!(AnyDevice::Mps, [Cpu, CpuN<2>], |device| name(device)).is_err());
/// # Ok::<(), typetorch::Error>(())
/// ```
#[macro_export]
macro_rules! with_device {
    ($device:expr, |$name:pat_param| $body:expr $(,)?) => {
        $crate::with_device!(
            @match $device,
            [$crate::Cpu, $crate::CpuN<1>, $crate::Cuda<0>, $crate::Cuda<1>, $crate::Mps],
            |device| {
                let $name = $crate::rules::__private::opaque(device);
                $body
            },
            |$name| $body
        )
    };
    ($device:expr, [$($listed:ty),+ $(,)?], |$name:pat_param| $body:expr $(,)?) => {
        $crate::with_device!(
            @match $device,
            [$($listed),+],
            |$name| $crate::Result::<_>::Ok($body),
            |other| $crate::Result::Err($crate::rules::__private::unlisted_device(
                other,
                &[$($crate::Device::to_any(<$listed as ::core::default::Default>::default())),+],
            ))
        )
    };
    (@match $device:expr, [$($listed:ty),+], |$name:pat_param| $body:expr, |$other:pat_param| $otherwise:expr) => {{
        let device = $crate::Device::to_any($device);
        $(if let $crate::Result::Ok($name) = <$listed as ::core::convert::TryFrom<_>>::try_from(device) {
            $body
        } else)+ {
            let $other = device;
            $otherwise
        }
    }};
}

/// `device`, of a type that the compiler treats as generic.
pub fn opaque<D: StaticDevice + Into<tch::Device>>(
    device: D,
) -> impl StaticDevice + Into<tch::Device> {
    device
}

/// The error of [`with_device!`] for a device outside its list.
pub fn unlisted_device(device: AnyDevice, listed: &[AnyDevice]) -> Error {
    let listed = listed.iter().map(AnyDevice::to_string).collect::<Vec<_>>().join(", ");
    let message = format!(
        "this program was compiled for {listed}, not for {device}: \
         choose one of those, or add the device to the list in `with_device!`"
    );
    Error::new(ErrorKind::Unavailable, message)
}
