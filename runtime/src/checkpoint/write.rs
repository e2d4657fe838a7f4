//! Saves a model.

use std::{cmp::Reverse, io::Write, path::Path};

use safetensors::tensor::TensorInfo;

use super::header::{Header, METADATA, dtype_of};
use super::{Slot, atomic, cannot, io_error, slots};
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::inventory::Entry;
use crate::sys::inspect::inspect;

/// The most bytes that are copied at a time, of a tensor that is on a GPU or not in row-major order.
const PIECE: usize = 16 << 20;

pub(crate) fn save(entries: &[Entry], path: &Path) -> Result<()> {
    let (slots, _) = slots(entries)?;
    let (header, tensors) = lay_out(&slots)?;
    let saved = atomic::replace(path, |out| {
        out.write_all(&header.to_bytes()?).map_err(io_error)?;
        tensors.into_iter().try_for_each(|tensor| write_elements(tensor, out))
    });
    saved.map_err(|error| cannot("save", path, error))
}

/// The header, and the tensors in its order.
fn lay_out<'m>(slots: &[Slot<'m>]) -> Result<(Header, Vec<&'m tch::Tensor>)> {
    let mut header = Header::default();
    // The transformers library asks for this.
    header.metadata.insert("format".into(), "pt".into());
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
        if slot.first == index {
            stored.push((slot, dtype, kind.elt_size_in_bytes()));
        } else {
            header.metadata.insert(path.clone(), slots[slot.first].entry.path.clone());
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

/// Writes the elements in row-major order.
fn write_elements(tensor: &tch::Tensor, out: &mut dyn Write) -> Result<()> {
    let facts = inspect(tensor)?;
    if facts.contiguous && facts.device()?.is_cpu() {
        return out.write_all(facts.host_bytes()?).map_err(io_error);
    }
    let (tensor, bytes) =
        (tensor.f_detach()?, facts.elements as usize * facts.kind()?.elt_size_in_bytes());
    let pieces = match facts.sizes() {
        _ if bytes <= PIECE => vec![tensor.f_contiguous()?.f_to_device(tch::Device::Cpu)?],
        [1, ..] => vec![tensor.f_select(0, 0)?],
        _ => tensor.f_chunk(bytes.div_ceil(PIECE) as i64, 0)?,
    };
    pieces.iter().try_for_each(|piece| write_elements(piece, out))
}
