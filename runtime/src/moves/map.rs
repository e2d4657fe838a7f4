//! A new value from a function of each tensor.

use crate::dtype;
use crate::error::Result;
use crate::sys::autograd::{clear_gradient, recording};
use crate::sys::note::Note;
use crate::sys::{inspect::inspect, storages::storages};
use crate::tensor::Tensor;
use crate::transfer::{Request, assign_together, transfer};
use crate::tree::{
    Moves, Rebuild, TensorEntry, follow_ties, replace_tensors, table, with_same_tensors,
};

pub(super) fn map_tensors<T: Rebuild<T>>(
    source: &T,
    map: &mut dyn FnMut(&str, &Tensor) -> Tensor,
) -> Result<T> {
    let rows = table::<Moves>(source)?;
    let mut tensors: Vec<_> = rows.iter().map(|row| row.tensor.shallow_clone()).collect();
    // Tensors that share a storage are copied together and then written, so that they still share it.
    let is_copied = |row: &TensorEntry| row.shares_storage || row.transient;
    copy_in_place(
        tensors.iter_mut().zip(&rows).filter(|(_, row)| is_copied(row)).map(|pair| pair.0),
    )?;
    rows.iter()
        .zip(&tensors)
        .filter(|(row, _)| is_copied(row))
        .try_for_each(|(_, copy)| clear_gradient(copy))?;
    let mut writes = Vec::new();
    for (position, row) in rows.iter().enumerate().filter(|(_, row)| row.first_saved) {
        let value = row.readable().map(|old| recording(false, || map(&row.path, &old)))?;
        if row.shares_storage {
            row.expect_like(&value)?;
            writes.push((&*row.path, tensors[position].shallow_clone(), value.into_tch()));
        } else {
            tensors[row.tie.unwrap_or(position)] =
                adopt(row, value).map_err(|error| error.at(&row.path))?;
        }
    }
    assign_together(&writes)?;
    follow_ties(&rows, &mut tensors);
    let mut result = with_same_tensors(source)?;
    replace_tensors::<Moves>(&mut result, &tensors)?;
    Ok(result)
}

/// Prepares `value` to replace `row`'s tensor: with its own storage, and trainable if the old one is.
fn adopt(row: &TensorEntry, value: Tensor) -> Result<tch::Tensor> {
    row.expect_allowed(&value)?;
    let mut tensor = value.into_tch();
    tensor = tensor.f_detach()?;
    let (old, new) = (row.meta()?, inspect(&tensor)?);
    let trainable = old.trainable && dtype::has_gradients(new.kind()?);
    if !new.dense || storages(&tensor)?.any(|storage| storage.users > 1) {
        tensor = tensor.f_to_dtype(new.kind()?, false, true)?;
    }
    if row.is_raw() && row.parameter && !trainable {
        Note::of(&tensor)?.set_frozen();
    }
    Ok(tensor.f_set_requires_grad(trainable)?)
}

/// Replaces `tensors` by independent copies, which keep the ties and overlaps among them.
pub(crate) fn copy_in_place<'a>(
    tensors: impl IntoIterator<Item = &'a mut tch::Tensor>,
) -> Result<()> {
    let tensors: Vec<_> = tensors.into_iter().collect();
    let originals: Vec<_> = tensors.iter().map(|tensor| tensor.shallow_clone()).collect();
    let copies: Vec<tch::Tensor> = recording(false, || transfer(&originals, Request::STAY))?;
    tensors.into_iter().zip(copies).for_each(|(tensor, copy)| *tensor = copy);
    Ok(())
}
