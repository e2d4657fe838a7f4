//! Where a value is, at run time.

use crate::device::AnyDevice;
use crate::error::{Error, Result};
use crate::tree::{Moves, Node, Path, Tree, same_device};

/// A device that a value has something on, and the first field that is there.
pub(crate) struct DeviceUse {
    pub device: AnyDevice,
    pub path: String,
    /// Only raw tensors are there so far, so it may yet turn out to be any logical CPU.
    raw: bool,
}

/// The distinct devices of `value`, in the order of its fields.
pub(crate) fn device_uses(value: &dyn Tree<Moves>) -> Result<Vec<DeviceUse>> {
    let mut uses: Vec<DeviceUse> = Vec::new();
    value.walk(&Path::ROOT, &mut |at, node| {
        let (device, raw) = match node {
            Node::Tensor(leaf) => {
                (leaf.location().map_err(|error| error.at(at))?, leaf.device.is_none())
            }
            Node::Custom { device, .. } => (device, false),
            _ => (None, false),
        };
        let Some(device) = device else { return Ok(()) };
        let used = || DeviceUse { device, path: at.to_string(), raw };
        match uses.iter_mut().find(|used| same_device(used.device, device, raw || used.raw)) {
            Some(known) if known.raw && !raw => *known = used(),
            Some(_) => {}
            None => uses.push(used()),
        }
        Ok(())
    })?;
    Ok(uses)
}

pub(super) fn device(value: &dyn Tree<Moves>) -> Result<Option<AnyDevice>> {
    match &device_uses(value)?[..] {
        [a, b, ..] => Err(on_several("device", a, b)),
        uses => Ok(uses.first().map(|used| used.device)),
    }
}

pub(super) fn on_several(what: &str, a: &DeviceUse, b: &DeviceUse) -> Error {
    let message = format!(
        "the value is on more than one {what}: `{}` is on {} and `{}` is on {}; `devices()` lists them all",
        a.path, a.device, b.path, b.device
    );
    Error::between(a.device, b.device, message)
}

#[track_caller]
pub(super) fn devices(value: &dyn Tree<Moves>) -> Vec<AnyDevice> {
    device_uses(value)
        .expect("cannot list the devices")
        .into_iter()
        .map(|used| used.device)
        .collect()
}
