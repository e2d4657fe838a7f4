//! Saves a model.

use std::{cmp::Reverse, path::Path};

use safetensors::tensor::TensorInfo;

use super::header::{FORMAT, Header, METADATA, dtype_of};
use super::output::Output;
use super::{Slot, atomic, cannot, room, slots};
use crate::deferred;
use crate::device::Cpu;
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::inventory::Entry;
use crate::moves::ToDevice;
use crate::sys::inspect::inspect;

/// The most bytes that are copied at a time, of tensors that are on a GPU or not in row-major order.
const PIECE: usize = 16 << 20;

pub(crate) fn save(entries: &[Entry], path: &Path) -> Result<()> {
    room::require(working_memory(entries)?).map_err(|error| cannot("save", path, error))?;
    entries.iter().for_each(|entry| deferred::before_use(&entry.tensor));
    let (slots, _) = slots(entries)?;
    let (header, tensors) = lay_out(&slots)?;
    let saved = atomic::replace(path, |out| {
        out.write_slice(&header.to_bytes()?)?;
        let mut elements = Elements { out, waiting: Vec::new(), waiting_bytes: 0 };
        tensors.into_iter().try_for_each(|tensor| elements.add(tensor))?;
        elements.flush()
    });
    saved.map_err(|error| cannot("save", path, error))
}

/// An upper bound on what a save allocates in ways that cannot fail gracefully.
fn working_memory(entries: &[Entry]) -> Result<usize> {
    // The write buffer, and the stacks of the threads that sync and close files.
    let mut bytes = 6 << 20;
    let mut copies = false;
    for entry in entries {
        // Its slot, and its part of the header.
        bytes += 1024 + 16 * entry.path.len();
        copies |= !(entry.device.is_cpu() && entry.facts()?.contiguous);
    }
    // A copy may be the first work for libtorch's threads, each of which then gets a stack.
    let stacks = if copies { tch::get_num_threads().max(1) as usize * (8 << 20) } else { 0 };
    Ok(bytes + stacks)
}

/// The header, and the tensors in its order.
fn lay_out<'m>(slots: &[Slot<'m>]) -> Result<(Header, Vec<&'m tch::Tensor>)> {
    let mut header = Header::default();
    header.metadata.insert(FORMAT.0.into(), FORMAT.1.into());
    // A tie's data is under its first path, and its other paths are keys of the metadata. One of
    // those keys is taken, so a tie with that path has its data there.
    let displaced = slots.iter().position(|slot| slot.entry.path == FORMAT.0);
    let holder = |slot: &Slot<'_>| {
        displaced.filter(|&other| slots[other].first == slot.first).unwrap_or(slot.first)
    };
    let mut stored = Vec::with_capacity(slots.len());
    for (index, slot) in slots.iter().enumerate().filter(|(_, slot)| !slot.follows) {
        let (path, kind) = (&slot.entry.path, slot.kind);
        let Some(dtype) = dtype_of(kind) else {
            let message = format!("safetensors has no dtype {}", dtype::name(kind));
            return Err(Error::new(ErrorKind::DType, message).at(path));
        };
        if path == METADATA {
            let message = "safetensors reserves this key: rename the field";
            return Err(Error::new(ErrorKind::Invalid, message).at(path));
        }
        if holder(slot) == index {
            stored.push((slot, dtype, kind.elt_size_in_bytes()));
        } else {
            header.metadata.insert(path.clone(), slots[holder(slot)].entry.path.clone());
        }
    }
    // The widest come first, so that every tensor is aligned.
    stored.sort_by_key(|&(_, _, width)| Reverse(width));
    let mut end = 0;
    for &(Slot { entry, facts, .. }, dtype, width) in &stored {
        let shape = facts.sizes().iter().map(|&size| size as usize).collect();
        let data_offsets = (end, end + facts.elements as usize * width);
        header.tensors.push((entry.path.clone(), TensorInfo { dtype, shape, data_offsets }));
        end = data_offsets.1;
    }
    Ok((header, stored.into_iter().map(|(slot, ..)| &slot.entry.tensor).collect()))
}

/// Writes tensors' elements in row-major order. Small tensors leave a GPU together.
struct Elements<'w, 'f> {
    out: &'w mut Output<'f>,
    waiting: Vec<tch::Tensor>,
    waiting_bytes: usize,
}

impl Elements<'_, '_> {
    fn add(&mut self, tensor: &tch::Tensor) -> Result<()> {
        let facts = inspect(tensor)?;
        let bytes = facts.elements as usize * facts.kind()?.elt_size_in_bytes();
        if self.waiting_bytes + bytes > PIECE {
            self.flush()?;
        }
        if self.waiting.is_empty() && facts.contiguous && facts.device()?.is_cpu() {
            return self.out.write(facts.bytes()?);
        }
        let tensor = tensor.f_detach()?;
        match facts.sizes() {
            _ if bytes <= PIECE => {
                self.waiting.push(tensor);
                self.waiting_bytes += bytes;
                Ok(())
            }
            [1, ..] => self.add(&tensor.f_select(0, 0)?),
            _ => {
                let pieces = tensor.f_chunk(bytes.div_ceil(PIECE) as i64, 0)?;
                pieces.iter().try_for_each(|piece| self.add(piece))
            }
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.waiting_bytes = 0;
        for piece in std::mem::take(&mut self.waiting).into_device(Cpu)? {
            let piece = piece.f_contiguous()?;
            self.out.write(inspect(&piece)?.bytes()?)?;
        }
        Ok(())
    }
}
