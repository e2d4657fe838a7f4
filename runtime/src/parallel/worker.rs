//! One replica's tensors, which outlive the calls that use them.
//!
//! For each call the model's structure is rebuilt around them, so that a replica always has the
//! model's current mode and settings.

use super::buckets::Buckets;
use super::layout::{Class, Layout};
use crate::device::{AnyDevice, Device, Replica};
use crate::error::Result;
use crate::inventory::inventory;
use crate::moves::{Staging, ToDevice, transfer};
use crate::sealed::Token;
use crate::sys::autograd::recording;
use crate::sys::stream::{self, queue_copies};
use crate::transfer::writable;
use crate::tree::{Copying, Moves, Path, Request, each_tensor_mut};

pub(super) struct Worker {
    /// Any lifetime would do: what matters is that the user's closure must accept them all.
    pub device: Replica<'static>,
    leaves: Vec<tch::Tensor>,
    /// Pairs of an own tensor and the model's, to copy from the second to the first.
    parameters: Vec<(tch::Tensor, tch::Tensor)>,
    buffers: Vec<(tch::Tensor, tch::Tensor)>,
    /// The model's parameters may have changed since they were last copied.
    pub stale: bool,
    /// Pairs likewise, of the parameters that take gradients.
    trainable: Vec<(tch::Tensor, tch::Tensor)>,
    /// Made at the first training step.
    buckets: Option<Buckets>,
    /// Gradients accumulate as a sum over items divided by this; 0 if there are none.
    pub unit: f64,
}

impl Worker {
    /// The first replica is on the model's device, and trains the model's own parameters. Its
    /// buffers are copies like any other replica's, so that a failed step leaves no trace.
    pub fn new<M: ToDevice>(
        model: &M,
        layout: &Layout,
        device: AnyDevice,
        first: bool,
    ) -> Result<Self> {
        let leaves = if first {
            shared_leaves(layout)?
        } else {
            let copy = recording(false, || model.to_device(device))?;
            inventory::<Moves>(&copy)?.into_iter().map(|entry| entry.tensor).collect()
        };
        let pairs = |classes: &[Class]| {
            let positions = classes.iter().flat_map(|&class| layout.positions(class));
            let pair = |position: usize| {
                recording(false, || writable(&leaves[position], &layout.entries[position].tensor))
            };
            positions.map(pair).collect::<Result<Vec<_>>>()
        };
        Ok(Self {
            device: Replica::assume(device, Token),
            parameters: pairs(if first { &[] } else { &[Class::Trainable, Class::Frozen] })?,
            buffers: pairs(&[Class::Buffer, Class::Transient])?,
            trainable: layout
                .positions(Class::Trainable)
                .map(|leaf| {
                    (leaves[leaf].shallow_clone(), layout.entries[leaf].tensor.shallow_clone())
                })
                .collect(),
            leaves,
            stale: false,
            buckets: None,
            unit: 0.0,
        })
    }

    /// The model's structure around this replica's tensors.
    pub fn replica<M: ToDevice>(&self, model: &M) -> Result<M::On<Replica<'static>>> {
        let mut replica = Staging::default().retag(
            model,
            &Path::ROOT,
            Request::to(self.device, Copying::Always),
        )?;
        let mut leaves = self.leaves.iter();
        each_tensor_mut(&mut replica, |_, leaf| {
            if leaf.tch.defined() {
                *leaf.tch = leaves.next().expect("the layout fits the model").shallow_clone();
            }
            Ok(())
        })?;
        Ok(replica)
    }

    /// Copies the model's current values from `home`, its device.
    pub fn refresh(&mut self, home: AnyDevice) -> Result<()> {
        recording(false, || {
            queue_copies(if self.stale { &self.parameters } else { &[] })?;
            queue_copies(&self.buffers)
        })?;
        self.stale = false;
        // The host is on no stream.
        if self.device.to_any().is_cpu() { stream::finish(home) } else { Ok(()) }
    }

    /// Ends the step, so that the next one starts from no gradient.
    pub fn forget_gradients(&mut self) {
        self.unit = 0.0;
        self.buckets.iter_mut().for_each(|buckets| buckets.current = false);
    }

    pub fn buckets(&mut self) -> Result<&mut Buckets> {
        Ok(match &mut self.buckets {
            Some(buckets) => buckets,
            none => none.insert(Buckets::new(&self.trainable)?),
        })
    }
}

/// The model's own parameters and views of them, and copies of its other leaves.
fn shared_leaves(layout: &Layout) -> Result<Vec<tch::Tensor>> {
    let mut leaves: Vec<_> =
        layout.entries.iter().map(|entry| entry.tensor.shallow_clone()).collect();
    let unshared = |leaf: usize| {
        matches!(
            layout.entries[layout.entries[leaf].leader].class,
            Class::Buffer | Class::Transient
        )
    };
    let positions: Vec<_> = (0..leaves.len()).filter(|&leaf| unshared(leaf)).collect();
    let originals: Vec<_> = positions.iter().map(|&leaf| leaves[leaf].shallow_clone()).collect();
    let copies: Vec<tch::Tensor> = recording(false, || transfer(&originals, Request::STAY))?;
    for (leaf, copy) in positions.into_iter().zip(copies) {
        leaves[leaf] = copy;
    }
    Ok(leaves)
}
