//! Writes new values into tensors that exist already, as a load does.

use tch::Kind;

use super::batch::{Job, run};
use super::host::{self, Cast, Fill, Source};
use super::overlap::{View, overlapping_pairs};
use super::staged::{self, Stream, Upload};
use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::inspect::inspect;
use crate::sys::{autograd, bytes};

/// A tensor, and its new elements in row-major order.
pub(crate) struct Overwrite<'a> {
    pub tensor: &'a tch::Tensor,
    pub source: Source<'a>,
    /// The dtype of the source's elements.
    pub kind: Kind,
}

/// Overwrites strided tensors in place, so that every tie and view sees the new values.
pub(crate) fn overwrite(writes: &[Overwrite<'_>]) -> Result<()> {
    let mut lanes: Vec<((AnyDevice, Cast), Vec<&Overwrite<'_>>)> = Vec::new();
    let mut indirect = Vec::new();
    for write in writes {
        autograd::mark_written(write.tensor)?;
        let facts = inspect(write.tensor)?;
        let key = (facts.device()?, Cast { from: write.kind, to: facts.kind()? });
        match lanes.iter_mut().find(|(lane, _)| *lane == key) {
            _ if !facts.contiguous || key.0 == AnyDevice::Mps => indirect.push(write),
            Some((_, lane)) => lane.push(write),
            None => lanes.push((key, vec![write])),
        }
    }
    for ((device, cast), lane) in lanes {
        if device.is_cpu() {
            let targets =
                bytes::host_bytes_mut(&lane.iter().map(|write| write.tensor).collect::<Vec<_>>())?;
            let mut fills = Vec::with_capacity(lane.len());
            for (write, target) in lane.into_iter().zip(targets) {
                match target {
                    Some(to) => fills.push(Fill { to, from: write.source }),
                    None => indirect.push(write),
                }
            }
            fills.sort_unstable_by_key(|fill| fill.to.as_ptr());
            host::fill(&mut fills, cast)?;
        } else {
            let upload =
                |write: &&Overwrite<'_>| -> Result<_> { Ok(inspect(write.tensor)?.flat()?) };
            let vectors = lane.iter().map(upload).collect::<Result<Vec<_>>>()?;
            let uploads = vectors.into_iter().zip(&lane);
            let uploads = uploads
                .map(|(to, write)| Upload { parts: vec![(0..to.numel(), write.source)], to });
            staged::upload(&uploads.collect::<Vec<_>>(), cast, &mut Stream(device))?;
        }
    }
    indirect.into_iter().try_for_each(|write| assign(write.tensor, &write.values()?))
}

/// Copies `values`, which have its shape, into `tensor`, unseen by autograd.
pub(crate) fn assign(tensor: &tch::Tensor, values: &tch::Tensor) -> Result<()> {
    let facts = inspect(tensor)?;
    let (mut to, mut from) = (tensor.f_detach()?, values.f_detach()?);
    // libtorch refuses to write an element twice, as it would along an expanded axis.
    for (axis, (&stride, &size)) in facts.strides().iter().zip(facts.sizes()).enumerate() {
        if stride == 0 && size > 1 {
            (to, from) = (to.f_narrow(axis as i64, 0, 1)?, from.f_narrow(axis as i64, 0, 1)?);
        }
    }
    Ok(to.f_copy_(&from)?)
}

/// The pairs of writes that give different values to memory that their tensors share. A write
/// into a tensor that repeats its elements can contradict itself.
pub(crate) fn contradictions(writes: &[Overwrite<'_>]) -> Result<Vec<(usize, usize)>> {
    let mut suspects = Vec::new();
    let mut by_storage = Vec::with_capacity(writes.len());
    for (index, write) in writes.iter().enumerate() {
        let facts = inspect(write.tensor)?;
        by_storage.push((facts.storage, index));
        if !facts.dense && write.view().map(|view| view.is_expanded() || view.is_folded())? {
            suspects.push((index, index));
        }
    }
    by_storage.sort_unstable();
    for family in by_storage.chunk_by(|a, b| a.0 == b.0).filter(|family| family.len() > 1) {
        let views = family.iter().map(|&(_, index)| writes[index].view());
        let pairs = overlapping_pairs(&views.collect::<Result<Vec<_>>>()?);
        suspects.extend(pairs.into_iter().map(|(a, b)| (family[a.max(b)].1, family[a.min(b)].1)));
    }
    suspects.sort_unstable();
    suspects.dedup();
    let mut found = Vec::new();
    for (a, b) in suspects {
        if !writes[a].survives(&writes[b])? {
            found.push((a, b));
        }
    }
    Ok(found)
}

impl Overwrite<'_> {
    fn view(&self) -> Result<View> {
        let facts = inspect(self.tensor)?;
        Ok(View::of(&facts, facts.kind()?.elt_size_in_bytes()))
    }

    /// The new elements, on the host.
    fn values(&self) -> Result<tch::Tensor> {
        let facts = inspect(self.tensor)?;
        let host = AnyDevice::Cpu(0);
        let job = Job::of_bytes(self.source, facts.sizes(), self.kind, facts.kind()?, host);
        Ok(run(&[job])?.remove(0))
    }

    /// Whether this write's values are still there after `later`, tried out on scratch memory.
    fn survives(&self, later: &Self) -> Result<bool> {
        let size = inspect(self.tensor)?.storage_bytes;
        // Only the pages that the two views touch are ever backed by memory.
        let scratch = tch::Tensor::f_empty([size], (Kind::Uint8, tch::Device::Cpu))?;
        let rehearse = |write: &Self| -> Result<_> {
            let (facts, values) = (inspect(write.tensor)?, write.values()?);
            let length = size as usize / facts.kind()?.elt_size_in_bytes();
            let all = inspect(&scratch)?.alias(facts.kind()?, 0, length)?;
            let view = all.f_as_strided(facts.sizes(), facts.strides(), facts.offset)?;
            assign(&view, &values).map(|()| (view, values))
        };
        let (view, values) = rehearse(self)?;
        drop(rehearse(later)?);
        let result = view.f_contiguous()?;
        Ok(inspect(&result)?.host_bytes()? == inspect(&values)?.host_bytes()?)
    }
}
