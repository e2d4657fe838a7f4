//! Saves a model.

use std::{cmp::Reverse, path::Path};

use safetensors::tensor::TensorInfo;

use super::header::{FORMAT, Header, METADATA, dtype_of};
use super::output::Output;
use super::{ModelTensor, atomic, cannot, room, targets};
use crate::deferred;
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::inspect::inspect;
use crate::transfer::{Copying, host_values};
use crate::tree::TensorEntry;

/// The most bytes that are copied at a time, of tensors that are on a GPU or not in row-major order.
const PIECE: usize = 16 << 20;

pub(crate) fn save(rows: &[TensorEntry], path: &Path) -> Result<()> {
    room::require(working_memory(rows)?).map_err(|error| cannot("save", path, error))?;
    rows.iter().for_each(|row| deferred::before_use(&row.tensor));
    let (targets, _) = targets(rows)?;
    let (header, tensors) = lay_out(&targets)?;
    let saved = atomic::replace(path, |out| {
        out.write_slice(&header.to_bytes()?)?;
        let mut elements = Elements { out, waiting: Vec::new(), waiting_bytes: 0 };
        tensors.into_iter().try_for_each(|tensor| elements.add(tensor))?;
        elements.flush()
    });
    saved.map_err(|error| cannot("save", path, error))
}

/// An upper bound on what a save allocates in ways that cannot fail gracefully.
fn working_memory(rows: &[TensorEntry]) -> Result<usize> {
    // The write buffer, and the stacks of the threads that sync and close files.
    let mut bytes = 6 << 20;
    let mut copies = false;
    for row in rows {
        // Its `ModelTensor`, and its entry in the header.
        bytes += 1024 + 16 * row.path.len();
        copies |= !(row.device.is_cpu() && row.meta()?.contiguous);
    }
    // A copy may be the first work for libtorch's threads, each of which then gets a stack.
    let stacks = if copies { tch::get_num_threads().max(1) as usize * (8 << 20) } else { 0 };
    Ok(bytes + stacks)
}

/// The header, and the tensors in its order.
fn lay_out<'m>(targets: &[ModelTensor<'m>]) -> Result<(Header, Vec<&'m tch::Tensor>)> {
    let mut header = Header::default();
    header.metadata.insert(FORMAT.0.into(), FORMAT.1.into());
    // A tie's data is under its first path, and its other paths are keys of the metadata. One of
    // those keys is taken, so a tie with that path has its data there.
    let displaced = targets.iter().position(|target| target.row.path == FORMAT.0);
    let holder = |target: &ModelTensor<'_>| {
        displaced.filter(|&other| targets[other].first == target.first).unwrap_or(target.first)
    };
    let mut stored = Vec::with_capacity(targets.len());
    for (index, target) in targets.iter().enumerate().filter(|(_, target)| target.row.is_saved()) {
        let (path, kind) = (&target.row.path, target.kind);
        let Some(dtype) = dtype_of(kind) else {
            let message = format!("safetensors has no dtype {}", dtype::name(kind));
            return Err(Error::new(ErrorKind::DType, message).at(path));
        };
        if path == METADATA {
            let message = "safetensors reserves this key: rename the field";
            return Err(Error::new(ErrorKind::Invalid, message).at(path));
        }
        if holder(target) == index {
            stored.push((target, dtype, kind.elt_size_in_bytes()));
        } else {
            header.metadata.insert(path.clone(), targets[holder(target)].row.path.clone());
        }
    }
    // The widest come first, so that every tensor is aligned.
    stored.sort_by_key(|&(_, _, width)| Reverse(width));
    let mut end = 0;
    for &(ModelTensor { row, meta, .. }, dtype, width) in &stored {
        let shape = meta.sizes().iter().map(|&size| size as usize).collect();
        let data_offsets = (end, end + meta.elements as usize * width);
        header.tensors.push((row.path.clone(), TensorInfo { dtype, shape, data_offsets }));
        end = data_offsets.1;
    }
    Ok((header, stored.into_iter().map(|(target, ..)| &*target.row.tensor).collect()))
}

/// Writes tensors' elements in row-major order. Small tensors leave a GPU together.
struct Elements<'w, 'f> {
    out: &'w mut Output<'f>,
    waiting: Vec<tch::Tensor>,
    waiting_bytes: usize,
}

impl Elements<'_, '_> {
    fn add(&mut self, tensor: &tch::Tensor) -> Result<()> {
        let meta = inspect(tensor)?;
        let bytes = meta.elements as usize * meta.kind()?.elt_size_in_bytes();
        if self.waiting_bytes + bytes > PIECE {
            self.flush()?;
        }
        if self.waiting.is_empty() && meta.contiguous && meta.device()?.is_cpu() {
            return self.out.write(meta.bytes()?);
        }
        let tensor = tensor.f_detach()?;
        match meta.sizes() {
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
        for piece in host_values(&std::mem::take(&mut self.waiting), Copying::IfNeeded)? {
            self.out.write(inspect(&piece)?.bytes()?)?;
        }
        Ok(())
    }
}
