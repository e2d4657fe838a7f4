//! A card's end of a transfer.
//!
//! A copy between devices costs microseconds however small it is, and cannot cast. So a chunk of
//! many windows crosses in one piece, and a kernel gathers or scatters it on the card, casting as it
//! goes. That takes scratch memory there. A card that has none to spare does without.

use tch::Kind;

use super::chunk::{BUFFER, Chunk};
use super::{ring::Ring, staged::OnCard};
use crate::device::AnyDevice;
use crate::error::{ErrorKind, Result};
use crate::sys::inspect::inspect;
use crate::sys::stream::queue_copies;

/// Up to this many windows cross one by one.
const FEW: usize = 8;

/// A chunk's elements in the dtype that they cross in.
pub(super) enum ChunkData {
    Whole(tch::Tensor),
    Windows(Vec<tch::Tensor>),
}

impl ChunkData {
    /// The start of a vector of bytes, as the whole of `chunk`.
    pub fn on(bytes: &tch::Tensor, chunk: &Chunk, wire: Kind) -> Result<Self> {
        inspect(bytes)?.alias(wire, 0, chunk.len).map(Self::Whole)
    }

    fn windows(&self, chunk: &Chunk) -> Result<Vec<tch::Tensor>> {
        match self {
            Self::Whole(whole) => chunk.split(whole),
            Self::Windows(windows) => Ok(windows.iter().map(tch::Tensor::shallow_clone).collect()),
        }
    }

    /// Queues the copies that give this the elements of `source`.
    pub fn copy_from(&self, source: &Self, chunk: &Chunk) -> Result<()> {
        if let (Self::Whole(to), Self::Whole(from)) = (self, source) {
            return queue_copies(&[(to.shallow_clone(), from.shallow_clone())]);
        }
        let pairs = self.windows(chunk)?.into_iter().zip(source.windows(chunk)?);
        queue_copies(&pairs.collect::<Vec<_>>())
    }
}

/// Vectors of one dtype on one card, to be read or written chunk by chunk.
pub(super) struct CardEnd {
    pub card: usize,
    pub vectors: Vec<tch::Tensor>,
    kind: Kind,
    /// Bytes for one chunk. One is enough, since a stream does its work in order.
    scratch: Option<tch::Tensor>,
}

impl CardEnd {
    /// An end for `vectors` of `kind`, whose elements would best cross as `wire`.
    pub fn new(ring: &Ring, (card, vectors): OnCard, kind: Kind, wire: Kind) -> Result<Self> {
        let mut end = Self { card, vectors, kind, scratch: None };
        if !ring.lean && (wire != kind || end.vectors.len() > FEW) {
            let elements: usize = end.vectors.iter().map(tch::Tensor::numel).sum();
            let bytes = elements * kind.elt_size_in_bytes().max(wire.elt_size_in_bytes());
            let place = (Kind::Uint8, AnyDevice::Cuda(card).into());
            match tch::Tensor::f_empty([bytes.min(BUFFER) as i64], place)
                .map_err(crate::Error::from)
            {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
                scratch => end.scratch = Some(scratch?),
            }
        }
        Ok(end)
    }

    /// `wire` if this end can cast to and from it, and else its own dtype.
    pub fn wire_or_own(&self, wire: Kind) -> Kind {
        if self.scratch.is_some() { wire } else { self.kind }
    }

    fn windows(&self, chunk: &Chunk) -> Result<ChunkData> {
        chunk.windows_of(&self.vectors).map(ChunkData::Windows)
    }

    /// The scratch memory, if `chunk` is to pass through it.
    fn scratch_for(&self, chunk: &Chunk, wire: Kind) -> Result<Option<ChunkData>> {
        let wanted = wire != self.kind || chunk.windows.len() > FEW;
        let scratch = self.scratch.as_ref().filter(|_| wanted);
        scratch.map(|scratch| ChunkData::on(scratch, chunk, wire)).transpose()
    }

    /// The elements of `chunk`, ready to leave. They are good until the next call.
    pub fn send(&self, chunk: &Chunk, wire: Kind) -> Result<ChunkData> {
        let Some(scratch) = self.scratch_for(chunk, wire)? else { return self.windows(chunk) };
        scratch.copy_from(&self.windows(chunk)?, chunk)?;
        Ok(scratch)
    }

    /// Queues the copies that write `chunk` from `source`.
    pub fn receive(&self, chunk: &Chunk, wire: Kind, source: &ChunkData) -> Result<()> {
        let scratch = self.scratch_for(chunk, wire)?;
        scratch.iter().try_for_each(|scratch| scratch.copy_from(source, chunk))?;
        self.windows(chunk)?.copy_from(scratch.as_ref().unwrap_or(source), chunk)
    }
}
