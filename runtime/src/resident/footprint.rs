//! What a value takes up, and where.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use crate::device::{AnyDevice, Backend};
use crate::error::{Error, ErrorKind, Result};
use crate::moves::sites;
use crate::sys::{autograd, backend::empty_cache, inspect::inspect, storages::storages};
use crate::tree::{LeafRef, Moves, Node, Path, Walk};

/// Questions about the memory of any value that derives `ToDevice`, and its release.
///
/// ```
/// use typetorch::{Backend, prelude::*};
///
/// let weight = Parameter::new(Tensor::<S1<10>, f32, _>::zeros(Cpu));
/// let model = (weight.tied(), weight, Tensor::<S1<3>, i64, _>::zeros(CpuN::<1>));
/// assert_eq!(model.backend()?, Some(Backend::Cpu));
/// assert_eq!(model.bytes_per_device()?, [(Cpu.into(), 40), (CpuN::<1>.into(), 24)].into());
/// model.free()?;
/// # Ok::<(), typetorch::Error>(())
/// ```
pub trait Footprint: Walk<Moves> + Sized {
    /// The kind of device that the value is on, or `None` if it has no tensors. Two CUDA cards agree
    /// on it; for two kinds, the error names a field on each.
    fn backend(&self) -> Result<Option<Backend>> {
        let sites = sites(self)?;
        let Some(first) = sites.first() else { return Ok(None) };
        let backend = first.device.backend();
        let Some(other) = sites.iter().find(|site| site.device.backend() != backend) else {
            return Ok(Some(backend));
        };
        let message = format!(
            "the value is on more than one kind of device: `{}` is on {} and `{}` is on {}; \
             `devices()` lists them all",
            first.path, first.device, other.path, other.device
        );
        Err(Error::new(ErrorKind::Device, message))
    }

    /// The bytes that the value's tensors and their gradients keep alive on each device.
    ///
    /// A storage counts once however many ties and views share it, and whole however little of it a
    /// slice shows.
    fn bytes_per_device(&self) -> Result<BTreeMap<AnyDevice, usize>> {
        let mut census = Census::default();
        // Raw tensors, and leaves that do not know their device, count with those that do.
        let devices: Vec<_> = sites(self)?.iter().map(|site| site.device).collect();
        let host = devices.iter().copied().find(|device| device.is_cpu());
        self.walk(&Path::ROOT, &mut |at, node| match node {
            Node::Tensor(leaf) => census.add(leaf, host).map_err(|error| error.at(at)),
            Node::Custom { device, bytes } => {
                if let Some(device) = device.or(devices.first().copied()) {
                    *census.bytes.entry(device).or_default() += bytes;
                }
                Ok(())
            }
            Node::Rows(_) => Ok(()),
        })?;
        Ok(census.bytes)
    }

    /// Drops the value, and hands the memory that libtorch would keep for later tensors back to the
    /// driver. A storage that another handle shares stays valid, and allocated.
    fn free(self) -> Result<()> {
        drop(self);
        empty_cache()
    }
}

impl<T: Walk<Moves>> Footprint for T {}

#[derive(Default)]
struct Census {
    bytes: BTreeMap<AnyDevice, usize>,
    seen: FxHashSet<usize>,
}

impl Census {
    fn add(&mut self, leaf: LeafRef<'_>, host: Option<AnyDevice>) -> Result<()> {
        let Some(location) = leaf.location()? else { return Ok(()) };
        let device =
            host.filter(|_| leaf.device.is_none() && location.is_cpu()).unwrap_or(location);
        let gradient = autograd::gradient(leaf.tch, &inspect(leaf.tch)?)?;
        let total = self.bytes.entry(device).or_default();
        for tensor in [leaf.tch].into_iter().chain(&gradient) {
            let unseen = storages(tensor)?.filter(|storage| self.seen.insert(storage.id));
            *total += unseen.map(|storage| storage.bytes).sum::<usize>();
        }
        Ok(())
    }
}
