//! A mark on raw tensors that were frozen, which nothing else tells from buffers.

use super::inspect::inspect;
use super::note::Note;
use crate::error::Result;

/// Marks `tensor`, for all its handles.
pub(crate) fn mark(tensor: &tch::Tensor) -> Result<()> {
    Note::of(tensor).map(Note::set_frozen)
}

pub(crate) fn is_marked(tensor: &tch::Tensor) -> Result<bool> {
    Ok(inspect(tensor)?.note().is_some_and(Note::is_frozen))
}
