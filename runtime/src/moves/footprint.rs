//! What a value takes up, and where.

use std::collections::BTreeMap;

use rustc_hash::FxHashSet;

use super::query::{device_uses, on_several};
use crate::device::{AnyDevice, Backend};
use crate::error::Result;
use crate::sys::{autograd, backend::empty_cache, inspect::inspect, storages::storages};
use crate::tree::{LeafRef, Moves, Node, Path, Tree};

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
pub trait Footprint: Tree<Moves> + Sized {
    /// The kind of device that the value is on, or `None` if it has no tensors. Two CUDA cards agree
    /// on it; for two kinds, the error names a field on each.
    fn backend(&self) -> Result<Option<Backend>> {
        let uses = device_uses(self)?;
        match uses.iter().find(|used| used.device.backend() != uses[0].device.backend()) {
            Some(other) => Err(on_several("kind of device", &uses[0], other)),
            None => Ok(uses.first().map(|used| used.device.backend())),
        }
    }

    /// The bytes that the value's tensors and their gradients keep alive on each device.
    ///
    /// A storage counts once however many ties and views share it, and whole however little of it a
    /// slice shows.
    fn bytes_per_device(&self) -> Result<BTreeMap<AnyDevice, usize>> {
        let mut counts = ByteCounts::default();
        // Raw tensors, and leaves that do not know their device, count with those that do.
        let devices: Vec<_> = device_uses(self)?.iter().map(|used| used.device).collect();
        let host = devices.iter().copied().find(|device| device.is_cpu());
        self.walk(&Path::ROOT, &mut |at, node| match node {
            Node::Tensor(leaf) => counts.add(leaf, host).map_err(|error| error.at(at)),
            Node::Custom { device, bytes } => {
                if let Some(device) = device.or(devices.first().copied()) {
                    *counts.bytes.entry(device).or_default() += bytes;
                }
                Ok(())
            }
            _ => Ok(()),
        })?;
        Ok(counts.bytes)
    }

    /// Drops the value, and hands the memory that libtorch would keep for later tensors back to the
    /// driver. A storage that another handle shares stays valid, and allocated.
    fn free(self) -> Result<()> {
        drop(self);
        empty_cache()
    }
}

impl<T: Tree<Moves>> Footprint for T {}

#[derive(Default)]
struct ByteCounts {
    bytes: BTreeMap<AnyDevice, usize>,
    seen: FxHashSet<usize>,
}

impl ByteCounts {
    fn add(&mut self, leaf: LeafRef<'_>, host: Option<AnyDevice>) -> Result<()> {
        let Some(location) = leaf.location()? else { return Ok(()) };
        let device =
            host.filter(|_| leaf.device.is_none() && location.is_cpu()).unwrap_or(location);
        let meta = inspect(leaf.tch)?;
        let gradient = autograd::gradient(leaf.tch, &meta)?;
        let total = self.bytes.entry(device).or_default();
        for tensor in (!meta.hollow).then_some(leaf.tch).into_iter().chain(&gradient) {
            let unseen = storages(tensor)?.filter(|storage| self.seen.insert(storage.id));
            *total += unseen.map(|storage| storage.bytes).sum::<usize>();
        }
        Ok(())
    }
}
