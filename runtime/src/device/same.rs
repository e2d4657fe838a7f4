//! Which devices may meet in one operation.

use super::{AnyDevice, Device, StaticDevice};

/// Two device types whose tensors may meet: equal ones, or a static one and [`AnyDevice`], which
/// are then compared at run time.
#[diagnostic::on_unimplemented(
    message = "tensors are on different devices: `{Self}` and `{E}`",
    label = "move one side with `.to_device(..)`"
)]
pub trait SameDevice<E: Device>: Device {
    /// The more precisely known of the two.
    type Out: Device;
}

#[diagnostic::do_not_recommend]
impl<D: Device> SameDevice<D> for D {
    type Out = D;
}

#[diagnostic::do_not_recommend]
impl<D: StaticDevice> SameDevice<AnyDevice> for D {
    type Out = D;
}

#[diagnostic::do_not_recommend]
impl<D: StaticDevice> SameDevice<D> for AnyDevice {
    type Out = D;
}
