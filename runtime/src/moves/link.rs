//! Sends the gradients of a working copy's tensors back to their originals.

use crate::error::Result;
use crate::sys::link::{Backward, link};
use crate::sys::{autograd::is_recording, inspect::inspect};
use crate::transfer::{Copying, Request, transfer, view_like};
use crate::tree::Row;

/// One autograd node returns the gradients of about this many elements, as one batch.
const NODE_ELEMENTS: usize = 4 << 20;

/// The tensor of each of `copies`, with a gradient that flows to its original if that takes one.
pub(super) fn link_to_originals(originals: &[Row], copies: &[Row]) -> Result<Vec<tch::Tensor>> {
    let mut tensors: Vec<_> = copies.iter().map(|row| row.tensor.shallow_clone()).collect();
    let (mut wanted, mut elements, recording) = (Vec::new(), 0, is_recording());
    for (position, (original, copy)) in originals.iter().zip(copies).enumerate() {
        let (meta, follows) = (original.meta()?, copy.tie.or(copy.view_of).is_some());
        if recording && !follows && original.tensor.requires_grad() && meta.id != copy.meta()?.id {
            elements += meta.elements as usize;
            wanted.push((position, (meta.device()?, meta.kind()?, elements / NODE_ELEMENTS)));
        }
    }
    for node in wanted.chunk_by(|a, b| a.1 == b.1) {
        let pairs = node
            .iter()
            .map(|&(position, _)| (&*originals[position].tensor, &*copies[position].tensor));
        for (&(position, _), linked) in node.iter().zip(link::<ThroughEngine>(pairs)?) {
            tensors[position] = linked;
        }
    }
    for (position, copy) in copies.iter().enumerate() {
        tensors[position] = match (copy.tie, copy.view_of) {
            (Some(first), _) => tensors[first].shallow_clone(),
            (_, Some(base)) => view_like(&tensors[base], &copy.tensor)?,
            _ => continue,
        };
    }
    Ok(tensors)
}

struct ThroughEngine;

impl Backward for ThroughEngine {
    fn convert(gradients: Vec<tch::Tensor>, like: &tch::Tensor) -> Result<Vec<tch::Tensor>> {
        let like = inspect(like)?;
        transfer(
            &gradients,
            Request { dtype: Some(like.kind()?), ..Request::to(like.device()?, Copying::IfNeeded) },
        )
    }
}
