//! Freezing and unfreezing by path.

use crate::dtype;
use crate::error::Result;
use crate::inventory::Entry;
use crate::pattern::Pattern;
use crate::sys::{autograd, frozen};
use crate::tree::Role;

pub(super) fn set_trainable(entries: &[Entry], pattern: &Pattern, trainable: bool) -> Result<()> {
    let mut candidates = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        if can_train(entry, pattern)? {
            candidates.push((entry.tie.unwrap_or(index), entry.path.as_str()));
        }
    }
    let mut chosen = candidates.iter().filter(|(_, path)| pattern.covers(path)).peekable();
    if chosen.peek().is_none() {
        let what = match entries.iter().any(|entry| pattern.covers(&entry.path)) {
            true => "parameter that can train, only buffers (a raw tensor can be named in full)",
            false => "parameter",
        };
        return Err(pattern.unmatched(what, candidates.iter().map(|&(_, path)| path)));
    }
    let mut thawed = vec![false; entries.len()];
    for &(index, _) in chosen {
        let Entry { tensor, role, .. } = &entries[index];
        if tensor.requires_grad() == trainable {
            continue;
        }
        drop(tensor.f_set_requires_grad(trainable)?);
        thawed[index] = trainable;
        if !trainable {
            // A gradient left behind would go on moving the parameter.
            autograd::clear_gradient(tensor)?;
            if *role == Role::Raw {
                frozen::mark(tensor)?;
            }
        }
    }
    // A view that was taken of a frozen parameter joins autograd once its base's version changes.
    let bases = entries.iter().filter_map(|entry| entry.view_of).filter(|&base| thawed[base]);
    bases.into_iter().try_for_each(|base| autograd::mark_written(&entries[base].tensor))
}

/// Whether `entry` is a float parameter, or a raw tensor that was one or that `pattern` spells out.
fn can_train(entry: &Entry, pattern: &Pattern) -> Result<bool> {
    let facts = entry.facts()?;
    let differentiable = facts.trainable || facts.kind().is_ok_and(dtype::is_float);
    if !differentiable || facts.computed || entry.view_of.is_some() {
        return Ok(false);
    }
    Ok(entry.parameter
        || entry.role == Role::Raw
            && (pattern.names(&entry.path) || frozen::is_marked(&entry.tensor)?))
}
