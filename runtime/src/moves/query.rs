//! Where a value is, at run time.

use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::tree::{Moves, Node, Path, Walk, agree};

/// A device that a value has something on, and the first field that is there.
pub(crate) struct Site {
    pub device: AnyDevice,
    pub path: String,
    /// Only raw tensors are there so far, so it may yet turn out to be any logical CPU.
    raw: bool,
}

/// The distinct devices of `value`, in the order of its fields.
pub(crate) fn sites(value: &dyn Walk<Moves>) -> Result<Vec<Site>> {
    let mut sites: Vec<Site> = Vec::new();
    value.walk(&Path::ROOT, &mut |at, node| {
        let (device, raw) = match node {
            Node::Tensor(leaf) => {
                (leaf.location().map_err(|error| error.at(at))?, leaf.device.is_none())
            }
            Node::Custom { device, .. } => (device, false),
            Node::Rows(_) => (None, false),
        };
        let Some(device) = device else { return Ok(()) };
        let site = || Site { device, path: at.to_string(), raw };
        match sites.iter_mut().find(|site| agree(site.device, device, raw || site.raw)) {
            Some(known) if known.raw && !raw => *known = site(),
            Some(_) => {}
            None => sites.push(site()),
        }
        Ok(())
    })?;
    Ok(sites)
}

pub(super) fn device(value: &dyn Walk<Moves>) -> Result<Option<AnyDevice>> {
    match &sites(value)?[..] {
        [a, b, ..] => Err(Error::new(
            ErrorKind::Device,
            format!(
                "the value is on more than one device: `{}` is on {} and `{}` is on {}; `devices()` lists them all",
                a.path, a.device, b.path, b.device
            ),
        )),
        sites => Ok(sites.first().map(|site| site.device)),
    }
}

#[track_caller]
pub(super) fn devices(value: &dyn Walk<Moves>) -> Vec<AnyDevice> {
    sites(value).expect("cannot list the devices").into_iter().map(|site| site.device).collect()
}
