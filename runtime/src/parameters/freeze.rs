//! Freezing and unfreezing by path.

use crate::error::Result;
use crate::sys::{autograd, note::Note};
use crate::tree::TensorEntry;
use crate::tree::pattern::Pattern;

pub(super) fn set_trainable(
    rows: &[TensorEntry],
    pattern: &Pattern,
    trainable: bool,
) -> Result<()> {
    let mut candidates = Vec::new();
    for (index, row) in rows.iter().enumerate() {
        if can_train(row, pattern) {
            candidates.push((row.tie.unwrap_or(index), row.path.as_str()));
        }
    }
    let mut chosen = candidates.iter().filter(|(_, path)| pattern.covers(path)).peekable();
    if chosen.peek().is_none() {
        let what = match rows.iter().any(|row| pattern.covers(&row.path)) {
            true => "parameter that can train, only buffers (a raw tensor can be named in full)",
            false => "parameter",
        };
        return Err(pattern.unmatched(what, candidates.iter().map(|&(_, path)| path)));
    }
    let mut thawed = vec![false; rows.len()];
    for &(index, _) in chosen {
        let tensor = &*rows[index].tensor;
        if tensor.requires_grad() == trainable {
            continue;
        }
        drop(tensor.f_set_requires_grad(trainable)?);
        thawed[index] = trainable;
        if !trainable {
            // A gradient left behind would go on moving the parameter.
            autograd::clear_gradient(tensor)?;
            if rows[index].is_raw() {
                Note::of(tensor)?.set_frozen();
            }
        }
    }
    // A view that was taken of a frozen parameter joins autograd once its base's version changes.
    let bases = rows.iter().filter_map(|row| row.view_of).filter(|&base| thawed[base]);
    bases.into_iter().try_for_each(|base| autograd::mark_written(&rows[base].tensor))
}

/// Whether `row` is a float parameter, or a raw tensor that `pattern` spells out.
fn can_train(row: &TensorEntry, pattern: &Pattern) -> bool {
    row.can_train
        && row.view_of.is_none()
        && (row.parameter || row.is_raw() && pattern.names(&row.path))
}
