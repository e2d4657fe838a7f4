//! Brings values to the dtype that a stage computes in, and its results back.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use tch::Kind;

use crate::dtype;
use crate::error::{ErrorKind, Result};
use crate::moves::ToDevice;
use crate::sys::{autograd::with_versions, inspect::inspect};
use crate::transfer::{Copying, Request, transfer};
use crate::tree::{Choices, each_tensor_mut, with_same_tensors};

/// It reaches the floats whose types leave their dtype to run time.
#[derive(Clone, Copy)]
pub struct Conversion {
    /// Only floats of this dtype change, if it is given.
    from: Option<Kind>,
    to: Option<Kind>,
}

impl Conversion {
    pub(super) fn of(choices: &Choices) -> Option<Self> {
        choices.arithmetic.map(|kind| Self { from: None, to: Some(kind) })
    }

    /// The way back for results, to the dtype that the caller works in.
    pub(super) fn back_to(self, kind: Option<Kind>) -> Self {
        Self { from: self.to, to: kind }
    }

    pub(super) fn request(self) -> Request<'static> {
        Request { dtype: self.to, copying: Copying::IfNeeded, ..Request::STAY }
    }

    /// The converted `value`, and the dtype that the first tensor to change had. Nothing waits for a card,
    /// and an overflow is left for a loss scaler to find.
    pub(super) fn of_activations<V: ToDevice>(self, value: &V) -> Result<(V, Option<Kind>)> {
        let (mut converted, mut first) = (with_same_tensors(value)?, None);
        let mut copies = FxHashMap::<_, tch::Tensor>::default();
        each_tensor_mut(&mut converted, |_, leaf| {
            let meta = inspect(leaf.tch)?;
            let (Some(to), None, true) = (self.to, leaf.declared.kind, meta.defined()) else {
                return Ok(());
            };
            let now = meta.kind()?;
            if dtype::is_float(now) && now != to && self.from.is_none_or(|from| from == now) {
                first.get_or_insert(now);
                *leaf.tch = match copies.entry(meta.id) {
                    Entry::Occupied(tie) => tie.into_mut(),
                    Entry::Vacant(new) => new.insert(with_versions(|| leaf.tch.f_to_kind(to))?),
                }
                .shallow_clone();
            }
            Ok(())
        })?;
        Ok((converted, first))
    }

    pub(super) fn of_results<V: ToDevice>(self, value: &V) -> Result<V> {
        Ok(self.of_activations(value)?.0)
    }

    /// The same for a value that is written, whose views must go on overlapping.
    pub(super) fn of_cache<V: ToDevice>(self, value: &V) -> Result<V> {
        match transfer(value, self.request()) {
            Err(error) if error.kind() == ErrorKind::Pinned => with_same_tensors(value),
            converted => converted,
        }
    }
}
