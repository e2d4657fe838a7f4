//! The small exchanges on the host by which the ranks stay in step. Every rank makes the same ones in one order.

use tch::Kind;

use super::{World, vote};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::Exchange;
use crate::sys::group::Reduction;
use crate::sys::inspect::inspect;
use crate::sys::stream::queue_copies;

/// How a rank comes to [`World::meet`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Arrival {
    /// It begins a call, while others may have begun a step.
    AtStart,
    /// It is within a call, at a point that the others will reach.
    InTurn,
    /// It cannot take part in the call's other exchanges.
    Leaving,
}

/// How many numbers can travel with the exchange that begins a call.
pub(super) const ROOM: usize = 28;

impl World {
    /// The first exchange of a call, which also sums a few `values`. It has one size, since Gloo
    /// aborts the process if the ranks' exchanges differ.
    pub(super) fn begin(&self, call: &str, values: &mut [f64]) -> Result<()> {
        self.meet(call, values, Arrival::AtStart).map(drop)
    }

    /// The same at any point of a call. Returns whether any rank has left exchanges unfinished.
    pub(super) fn meet(&self, call: &str, values: &mut [f64], arrival: Arrival) -> Result<bool> {
        let Some(link) = &self.link else { return Ok(false) };
        let (leaves, passed) = (arrival == Arrival::Leaving, link.watch.passed() as f64);
        let mut message = [&vote::of(call)[..], &[leaves.into(), passed], &[0.0; ROOM]].concat();
        message[6..][..values.len()].copy_from_slice(values);
        let recalls = leaves || arrival == Arrival::AtStart && link.agreed().usual.is_some();
        let recall = || _ = recalls.then(|| link.watch.recall(leaves));
        let tensor = tch::Tensor::f_from_slice(&message)?;
        let met = link.wait_and(link.control.all_reduce(&tensor, Reduction::Sum), recall);
        met.inspect_err(|_| link.abandon())?;
        let message = Vec::<f64>::try_from(tensor)?;
        link.watch.pass(message[5] as u64 / self.size() as u64 + 3);
        let has_left = message[4] > 0.0;
        has_left.then(|| link.abandon());
        if vote::is_unanimous(&message[..4], self.size()) {
            values.copy_from_slice(&message[6..][..values.len()]);
            return Ok(has_left);
        }
        let (_, first) = self.first_text(Some(call))?.unwrap_or_default();
        let (rank, other) =
            self.first_text(Some(call).filter(|&call| call != first))?.unwrap_or_default();
        let message = format!(
            "the ranks are in different calls: rank 0 is in {first}, and rank {rank} in {other}; \
             `World::batches` gives every rank equally many steps"
        );
        Err(Error::new(ErrorKind::Replica, message))
    }

    /// Replaces each contiguous host tensor with its reduction over all ranks.
    pub(super) fn reduce(&self, tensors: &[(&tch::Tensor, Reduction)]) -> Result<()> {
        let Some(link) = &self.link else { return Ok(()) };
        let start = |&(tensor, how)| link.control.all_reduce(tensor, how);
        let works = Vec::from_iter(tensors.iter().map(start));
        works.into_iter().try_for_each(|work| link.wait(work))
    }

    /// As [`reduce`](Self::reduce) for many small host tensors of `f64` or `i64`, which travel together.
    pub(super) fn reduce_small(&self, tensors: &[(&tch::Tensor, Reduction)]) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        let mut groups = Vec::new();
        for reduction in [Reduction::Sum, Reduction::Min, Reduction::Max] {
            for kind in [Kind::Double, Kind::Int64] {
                let alike = tensors
                    .iter()
                    .filter(|(tensor, own)| (tensor.kind(), *own) == (kind, reduction));
                let parts =
                    alike.map(|(tensor, _)| tensor.f_view(-1)).collect::<Result<Vec<_>, _>>()?;
                if !parts.is_empty() {
                    groups.push((tch::Tensor::f_cat(&parts, 0)?, reduction, parts));
                }
            }
        }
        self.reduce(&Vec::from_iter(
            groups.iter().map(|(joined, reduction, _)| (joined, *reduction)),
        ))?;
        groups.into_iter().try_for_each(|(joined, _, parts)| {
            let lengths: Vec<_> = parts.iter().map(|part| part.numel() as i64).collect();
            queue_copies(&Vec::from_iter(
                parts.into_iter().zip(joined.f_split_with_sizes(lengths, 0)?),
            ))
        })
    }

    pub(super) fn add_up(&self, values: &mut [f64]) -> Result<()> {
        if self.size() > 1 && !values.is_empty() {
            let tensor = tch::Tensor::f_from_slice(values)?;
            self.reduce(&[(&tensor, Reduction::Sum)])?;
            tensor.f_copy_data(values, values.len())?;
        }
        Ok(())
    }

    /// Gives a contiguous host tensor of any dtype the value that it has on rank `root`.
    pub(super) fn broadcast(&self, tensor: &tch::Tensor, root: usize) -> Result<()> {
        let bytes = inspect(tensor)?.flat_bytes()?;
        let Some(link) = &self.link else { return Ok(()) };
        link.wait(link.control.start(&bytes, Exchange::From(root)))
    }

    /// Each rank's `bytes`.
    pub(super) fn gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut lengths = vec![0.0; self.size()];
        lengths[self.rank()] = bytes.len() as f64;
        self.add_up(&mut lengths)?;
        let own =
            |rank| if rank == self.rank() { bytes.into() } else { vec![0; lengths[rank] as usize] };
        let all = tch::Tensor::f_from_slice(&Vec::from_iter((0..self.size()).flat_map(own)))?;
        self.reduce(&[(&all, Reduction::Sum)])?;
        let mut all = Vec::<u8>::try_from(all)?.into_iter();
        Ok(lengths.iter().map(|&length| all.by_ref().take(length as usize).collect()).collect())
    }

    /// The text of the lowest rank that has one, with that rank.
    pub(super) fn first_text(&self, text: Option<&str>) -> Result<Option<(usize, String)>> {
        let mut lengths = vec![0.0; self.size()];
        lengths[self.rank()] = text.map_or(0, |text| text.len() + 1) as f64;
        self.add_up(&mut lengths)?;
        let Some(root) = lengths.iter().position(|&length| length > 0.0) else { return Ok(None) };
        let mut bytes = text.unwrap_or_default().as_bytes().to_vec();
        bytes.resize(lengths[root] as usize, 0);
        let tensor = tch::Tensor::f_from_slice(&bytes)?;
        self.broadcast(&tensor, root)?;
        let bytes = Vec::<u8>::try_from(tensor)?;
        Ok(Some((root, String::from_utf8_lossy(&bytes[..bytes.len() - 1]).into_owned())))
    }

    /// Fails on every rank if `outcome` is a failure on any.
    pub(super) fn fail_together<T>(&self, outcome: Result<T>) -> Result<T> {
        let text = outcome.as_ref().err().map(|error| serde_json::json!(error.parts()).to_string());
        let (first, value) = (self.first_text(text.as_deref()), outcome?);
        let Some((rank, text)) = first? else { return Ok(value) };
        let error =
            Error::from_parts(ErrorKind::Replica, serde_json::from_str(&text).unwrap_or_default());
        Err(error.within(format_args!("rank {rank} failed")))
    }
}
