//! What makes a copy a working one: its gradients and its writes to buffers go back to the original.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::link::link_to_originals;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{autograd::recording, read_only::ReadOnly, unrounded};
use crate::transfer::{Copying, assign, host_values};
use crate::tree::{Moves, TensorEntry, Tree, replace_tensors, table};

const READ_ONLY: &str =
    "it is a weight of a working copy, so a write would be lost: write the original";

/// It must be dropped before the copy, whose weights it protects.
pub(crate) struct Loan {
    _read_only: ReadOnly,
    /// The original's tensors, but for the transient ones.
    originals: Vec<TensorEntry>,
    /// The positions of the weights that were copied, and the versions of the copies.
    constant: Vec<(usize, u32)>,
    /// The positions of those whose copies a forward pass may write.
    watched: Vec<usize>,
    /// Host snapshots of those copies, to find what has changed.
    first_values: Vec<tch::Tensor>,
}

impl Loan {
    /// Links `copy`, whose tensors are bare values, to `source`.
    pub fn begin(source: &impl Tree<Moves>, copy: &mut impl Tree<Moves>) -> Result<Self> {
        let (mut originals, mut copies) = (table(source)?, table(copy)?);
        replace_tensors(copy, &link_to_originals(&originals, &copies)?)?;
        originals.retain(|row| !row.transient);
        copies.retain(|row| !row.transient);

        let (mut protected, mut constant, mut watched) =
            (FxHashSet::default(), Vec::new(), Vec::new());
        for (position, (original, copy)) in originals.iter().zip(&copies).enumerate() {
            let (old, new) = (original.meta()?.storage, copy.meta()?.storage);
            if old != new && original.parameter && !original.in_cell {
                protected.insert(new);
                constant.push((position, copy.meta()?.version));
            } else if old != new && is_writable(original) {
                unrounded::remember(&copy.tensor, &original.tensor)?;
            }
            watched.extend(
                (is_writable(original) && (old != new || original.in_cell)).then_some(position),
            );
        }
        let first_values = values_at(&watched, &copies)?;
        let _read_only = ReadOnly::new(Arc::new(protected), READ_ONLY);
        Ok(Self { _read_only, originals, constant, watched, first_values })
    }

    /// Gives the original's buffers the elements that have changed in those of `copy`.
    pub fn end(&self, copy: &impl Tree<Moves>) -> Result<()> {
        recording(false, || self.write_back(table(copy)?))
    }

    fn write_back(&self, mut copies: Vec<TensorEntry>) -> Result<()> {
        copies.retain(|row| !row.transient);
        let alike = |(a, b): (&TensorEntry, &TensorEntry)| {
            a.path == b.path && (!a.in_cell || a.tensor.size() == b.tensor.size())
        };
        if copies.len() != self.originals.len() || !self.originals.iter().zip(&copies).all(alike) {
            let message = "a forward pass added, removed or reshaped a buffer: mark a cache `#[typetorch(transient)]`";
            return Err(Error::new(ErrorKind::Shape, message));
        }
        // Raw tch does not ask whether it may write.
        for &(position, version) in &self.constant {
            if copies[position].meta()?.version != version {
                return Err(Error::new(ErrorKind::Invalid, READ_ONLY).at(&copies[position].path));
            }
        }
        let values = self.first_values.iter().zip(values_at(&self.watched, &copies)?);
        let pairs = self.watched.iter().map(|&at| (&self.originals[at], &copies[at]));
        for ((original, copy), (before, after)) in pairs.zip(values) {
            let before = &before.f_to_kind(after.f_kind()?)?;
            if original.meta()?.id != copy.meta()?.id && !after.f_equal(before)? {
                let old = original.tensor.f_detach()?.f_to(tch::Device::Cpu)?;
                let new = after
                    .f_to_kind(old.f_kind()?)?
                    .f_where_self(&after.f_ne_tensor(before)?, &old)?;
                assign(&original.tensor, &new).map_err(|error| error.at(&copy.path))?;
            }
        }
        Ok(())
    }
}

/// Whether a forward pass, which has only `&`, may write the tensor of this row of the original.
fn is_writable(row: &TensorEntry) -> bool {
    let is_buffer = !row.parameter && !row.tensor.requires_grad();
    let is_dense = || row.meta().is_ok_and(|meta| meta.strided);
    row.first_saved && (is_buffer || row.in_cell) && is_dense()
}

/// Host copies of the `copies` at these `positions`.
fn values_at(positions: &[usize], copies: &[TensorEntry]) -> Result<Vec<tch::Tensor>> {
    let values = positions.iter().map(|&position| unrounded::recall(&copies[position].tensor));
    host_values(&values.collect::<Result<Vec<_>>>()?, Copying::Always)
}
