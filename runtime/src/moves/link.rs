//! Sends the gradients of a working copy's tensors back to their originals.

use tch::Kind;

use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::{autograd::is_recording, node};
use crate::transfer::{Copying, Request, transfer_each, view_like};
use crate::tree::{TensorEntry, follow_ties};

/// One autograd node returns the gradients of about this many elements, as one batch.
const NODE_ELEMENTS: usize = 4 << 20;

/// The tensor of each of `copies`, with a gradient that flows to its original if that takes one.
pub(super) fn link_to_originals(
    originals: &[TensorEntry],
    copies: &[TensorEntry],
) -> Result<Vec<tch::Tensor>> {
    let mut tensors: Vec<_> = copies.iter().map(|row| row.tensor.shallow_clone()).collect();
    let (mut wanted, mut elements, recording) = (Vec::new(), 0, is_recording());
    for (position, (original, copy)) in originals.iter().zip(copies).enumerate() {
        let (meta, follows) = (original.meta()?, copy.tie.or(copy.view_of).is_some());
        if recording && !follows && original.tensor.requires_grad() && meta.id != copy.meta()?.id {
            elements += meta.elements as usize;
            wanted.push((position, (meta.device()?, meta.kind()?, elements / NODE_ELEMENTS)));
        }
    }
    for batch in wanted.chunk_by(|a, b| a.1 == b.1) {
        let [inputs, outputs] = [originals, copies]
            .map(|rows| batch.iter().map(|&(position, _)| &*rows[position].tensor));
        let (device, kind, _) = batch[0].1;
        let linked = node::attach(inputs, [], outputs, move |_, all| convert(&all, device, kind))?;
        for (&(position, _), linked) in batch.iter().zip(linked) {
            tensors[position] = linked;
        }
    }
    for (position, copy) in copies.iter().enumerate() {
        if let Some(base) = copy.view_of {
            tensors[position] = view_like(&tensors[base], &copy.tensor)?;
        }
    }
    follow_ties(copies, &mut tensors);
    Ok(tensors)
}

fn convert(gradients: &[tch::Tensor], device: AnyDevice, kind: Kind) -> Result<Vec<tch::Tensor>> {
    let request = Request { dtype: Some(kind), ..Request::to(device, Copying::IfNeeded) };
    // Gradients that overlap must not go on doing so.
    transfer_each(gradients.iter().map(|gradient| (gradient, request)))
}
