//! One replica's tensors, which outlive the calls that use them.
//!
//! For each call the model's structure is rebuilt around them, so that a replica always has the
//! model's current mode and settings. They are never the model's own, so its gradients are not
//! theirs. But a parameter that no forward pass may write is not copied to the memory that it is in
//! already: the replica's is another tensor on the same elements.

use std::collections::BTreeMap;

use super::buckets::Buckets;
use super::layout::{Class, Layout};
use super::revisions::Revisions;
use crate::device::{AnyDevice, Device, Replica};
use crate::error::{Error, ErrorKind, Result};
use crate::moves::ToDevice;
use crate::sealed::Token;
use crate::sys::autograd::{clear_gradient, recording};
use crate::sys::inspect::inspect;
use crate::sys::stream::{self, queue_copies};
use crate::transfer::{Copying, Request, Transfer, transfer, view_like, without_repeats};
use crate::tree::replace_tensors;

pub(super) struct ReplicaTensors {
    /// Any lifetime would do: what matters is that the user's closure must accept them all.
    pub device: Replica<'static>,
    /// One for each entry of the layout.
    pub leaves: Vec<tch::Tensor>,
    copies: Vec<Copied>,
    /// Made at the first training step.
    pub buckets: Option<Buckets>,
}

/// A leaf that has elements of its own.
struct Copied {
    position: usize,
    /// Handles for a copy into the replica's elements from the model's.
    pair: (tch::Tensor, tch::Tensor),
    /// The model's revision and the copy's version, when the two were last the same. `None` for a
    /// writable leaf, since kernels write running statistics without counting it.
    same_at: Option<(u64, u32)>,
}

impl ReplicaTensors {
    pub fn new(layout: &Layout, revisions: &Revisions, device: AnyDevice) -> Result<Self> {
        let mut leaves: Vec<Option<tch::Tensor>> = layout.entries.iter().map(|_| None).collect();
        let mut to_copy = BTreeMap::<AnyDevice, Vec<usize>>::new();
        let mut followers = Vec::new();
        for (position, entry) in layout.entries.iter().enumerate() {
            let leader = &layout.entries[entry.leader];
            let target = leader.pinned().unwrap_or(device);
            if entry.pinned().unwrap_or(device) != target {
                let message = format!(
                    "it shares its elements with `{}`, and only one is pinned",
                    leader.path
                );
                return Err(Error::new(ErrorKind::Tie, message).at(&entry.path));
            }
            if leader.writable || leader.tensor.device() != target.into() {
                to_copy.entry(target).or_default().push(position);
            } else if entry.class == Class::Follower {
                followers.push((position, entry));
            } else {
                let alias = entry.tensor.f_detach()?;
                leaves[position] =
                    Some(alias.f_set_requires_grad(entry.class == Class::Trainable)?);
            }
        }
        for (position, entry) in followers {
            let of = |position: usize| leaves[position].as_ref().expect("it comes earlier");
            let leaf = entry.tie.map(|first| Ok(of(first).shallow_clone()));
            leaves[position] =
                Some(leaf.unwrap_or_else(|| view_like(of(entry.leader), &entry.tensor))?);
        }

        let mut copies = Vec::new();
        for (target, positions) in to_copy {
            let original = |&position: &usize| layout.entries[position].tensor.shallow_clone();
            let originals: Vec<_> = positions.iter().map(original).collect();
            let request = Request::to(target, Copying::Always);
            let copied: Vec<tch::Tensor> = recording(false, || transfer(&originals, request))?;
            for (position, copy) in positions.into_iter().zip(copied) {
                let entry = &layout.entries[position];
                clear_gradient(&copy)?;
                if entry.class != Class::Follower {
                    let same_at = (revisions.numbers[position], inspect(&copy)?.version);
                    let pair = recording(false, || without_repeats(&copy, &entry.tensor))?;
                    copies.push(Copied {
                        position,
                        pair,
                        same_at: (!entry.writable).then_some(same_at),
                    });
                }
                leaves[position] = Some(copy);
            }
        }
        let leaves = leaves.into_iter().flatten().collect();
        Ok(Self { device: Replica::assume(device, Token), leaves, copies, buckets: None })
    }

    /// The model's structure around this replica's tensors.
    pub fn replica<M: ToDevice>(&self, model: &M) -> Result<M::On<Replica<'static>>> {
        let request = Request::to(self.device, Copying::Always);
        let mut replica = Transfer::default().rebuild(model, request)?;
        replace_tensors(&mut replica, &self.leaves)?;
        Ok(replica)
    }

    /// Copies what may differ from the model, which is on `home`.
    pub fn refresh(&mut self, revisions: &Revisions, home: AnyDevice) -> Result<()> {
        let now = |copy: &Copied| -> Result<_> {
            Ok((revisions.numbers[copy.position], inspect(&self.leaves[copy.position])?.version))
        };
        let mut pairs = Vec::new();
        for copy in &self.copies {
            if copy.same_at != Some(now(copy)?) {
                pairs.push((copy.pair.0.shallow_clone(), copy.pair.1.shallow_clone()));
            }
        }
        recording(false, || queue_copies(&pairs))?;
        for copy in self.copies.iter_mut().filter(|copy| copy.same_at.is_some()) {
            copy.same_at = Some(now(copy)?);
        }
        // The host is on no stream.
        if self.device.to_any().is_cpu() { stream::finish(home) } else { Ok(()) }
    }
}
