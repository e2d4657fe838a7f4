//! Writes new values into tensors that exist already, as a load does.

use tch::Kind;

use super::batch::{Job, run};
use super::host::{self, Cast, Fill, Source};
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
    indirect.into_iter().try_for_each(|write| {
        let facts = inspect(write.tensor)?;
        let values = run(&[Job::of_bytes(
            write.source,
            facts.sizes(),
            write.kind,
            facts.kind()?,
            AnyDevice::Cpu(0),
        )])?;
        Ok(write.tensor.f_detach()?.f_copy_(&values[0])?)
    })
}
