//! A new value from a function of each tensor.

use crate::dtype;
use crate::error::{Error, Result};
use crate::sys::autograd::{clear_gradient, recording};
use crate::sys::note::Note;
use crate::sys::{inspect::inspect, storages::storages};
use crate::tensor::Tensor;
use crate::transfer::{Request, assign, transfer};
use crate::tree::{Moves, Rebuild, Row, replace_tensors, table, with_same_tensors};

pub(super) fn map_tensors<T: Rebuild<T>>(
    source: &T,
    map: &mut dyn FnMut(&str, &Tensor) -> Tensor,
) -> Result<T> {
    let rows = table::<Moves>(source)?;
    let mut tensors: Vec<_> = rows.iter().map(|row| row.tensor.shallow_clone()).collect();
    // Tensors that share a storage are copied together and then written, so that they still share it.
    let is_copied = |row: &Row| row.shares_storage || row.transient;
    copy_in_place(
        tensors.iter_mut().zip(&rows).filter(|(_, row)| is_copied(row)).map(|pair| pair.0),
    )?;
    for (position, row) in rows.iter().enumerate() {
        let mut mapped = || {
            if let Some(first) = row.tie {
                return Ok(tensors[first].shallow_clone());
            }
            let copy = tensors[position].shallow_clone();
            if !is_copied(row) {
                return adopt(row, recording(false, || map(&row.path, &row.tensor())));
            }
            clear_gradient(&copy)?;
            if row.is_saved() {
                let value = recording(false, || map(&row.path, &row.tensor()));
                row.expect_like(&value).and_then(|()| assign(&copy, value.as_tch()))?;
            }
            Ok(copy)
        };
        tensors[position] = mapped().map_err(|error: Error| error.at(&row.path))?;
    }
    let mut result = with_same_tensors(source)?;
    replace_tensors::<Moves>(&mut result, &tensors)?;
    Ok(result)
}

/// Makes `value` the successor of `row`: a tensor with memory of its own, which trains if that does.
fn adopt(row: &Row, value: Tensor) -> Result<tch::Tensor> {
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
