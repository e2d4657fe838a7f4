//! One replica's tensors, which outlive the calls that use them.
//!
//! For each call the model's structure is rebuilt around them, so that a replica always has the
//! model's current mode and settings. They are never the model's own, so its gradients are not
//! theirs. But a parameter that no forward pass may write is not copied to the memory that it is in
//! already: the replica's is another tensor on the same elements.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::gathering::Gathering;
use super::layout::{Class, Layout};
use super::revisions::Revisions;
use super::units;
use crate::device::{AnyDevice, Device, Replica};
use crate::error::{Error, ErrorKind, Result};
use crate::moves::ToDevice;
use crate::sealed::Token;
use crate::sys::autograd::{clear_gradient, recording};
use crate::sys::inspect::inspect;
use crate::sys::stream::{self, queue_copies};
use crate::transfer::{Copying, Request, Transfer, transfer, view_like, without_repeats};
use crate::tree::{NodeMut, each_node_mut, replace_tensors};

pub(super) struct ReplicaTensors {
    /// Any lifetime would do: what matters is that the user's closure must accept them all.
    pub device: Replica<'static>,
    /// One for each entry of the layout.
    pub leaves: Vec<tch::Tensor>,
    copies: Vec<Copied>,
    /// For a sharded model.
    pub gathering: Option<Arc<Gathering>>,
    /// Its last backward pass left a trainable parameter without a gradient.
    pub had_unused: bool,
}

/// A leaf that has elements of its own.
pub(super) struct Copied {
    pub position: usize,
    /// Handles for a copy into the replica's elements from the model's.
    pub pair: (tch::Tensor, tch::Tensor),
    /// The model's revision and the copy's version, when the two were last the same. `None` for a
    /// writable leaf that a pass has had, since kernels write running statistics without counting it.
    same_at: Option<(u64, u32)>,
}

impl ReplicaTensors {
    pub fn new(layout: &Layout, revisions: &Revisions, device: AnyDevice) -> Result<Self> {
        let mut leaves: Vec<Option<tch::Tensor>> = layout.entries.iter().map(|_| None).collect();
        let mut to_copy = BTreeMap::<AnyDevice, Vec<usize>>::new();
        let mut followers = Vec::new();
        let (units, mut gathered) = units::prepare(layout, device)?;
        let is_sharded = layout.entries.iter().any(|entry| entry.owner.is_some());
        let gathering =
            is_sharded.then(|| Gathering::new(units, &layout.stages, device).map(Arc::new));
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
            let is_away = leader.owner.is_none() && leader.tensor.device() != target.into();
            if let Some(leaf) = gathered.remove(&position) {
                leaves[position] = Some(leaf);
            } else if leader.writable || is_away {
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
        let (device, gathering) = (Replica::assume(device, Token), gathering.transpose()?);
        Ok(Self { device, leaves, copies, gathering, had_unused: false })
    }

    /// The model's structure around this replica's tensors.
    pub fn replica<M: ToDevice>(&self, model: &M) -> Result<M::On<Replica<'static>>> {
        let request = Request::to(self.device, Copying::Always);
        let mut replica = Transfer::default().rebuild(model, request)?;
        replace_tensors(&mut replica, &self.leaves)?;
        if let Some(gathering) = &self.gathering {
            let mut stages = 0..;
            each_node_mut::<crate::tree::Moves>(&mut replica, |at, node| {
                if let (NodeMut::Stage(choices), false) = (node, at.in_stage) {
                    choices.gather = stages.next().and_then(|stage| gathering.for_stage(stage));
                }
                Ok(())
            })?;
        }
        Ok(replica)
    }

    fn now(&self, copy: &Copied, revisions: &Revisions) -> Result<(u64, u32)> {
        Ok((revisions.numbers[copy.position], inspect(&self.leaves[copy.position])?.version))
    }

    /// The copies that may differ from the model, each with its index.
    pub fn stale(&self, revisions: &Revisions) -> Result<Vec<(usize, &Copied)>> {
        let mut stale = Vec::new();
        for (index, copy) in self.copies.iter().enumerate() {
            stale.extend(
                (copy.same_at != Some(self.now(copy, revisions)?)).then_some((index, copy)),
            );
        }
        Ok(stale)
    }

    pub fn set_fresh(&mut self, index: usize, revisions: &Revisions) -> Result<()> {
        self.copies[index].same_at = Some(self.now(&self.copies[index], revisions)?);
        Ok(())
    }

    /// Copies what is still stale before a pass. The model is on `home`.
    pub fn refresh(
        &mut self,
        layout: &Layout,
        revisions: &Revisions,
        home: AnyDevice,
    ) -> Result<()> {
        let pair = |copy: &Copied| (copy.pair.0.shallow_clone(), copy.pair.1.shallow_clone());
        let (stale, pairs): (Vec<_>, Vec<_>) =
            self.stale(revisions)?.into_iter().map(|(index, copy)| (index, pair(copy))).unzip();
        recording(false, || queue_copies(&pairs))?;
        stale.into_iter().try_for_each(|index| self.set_fresh(index, revisions))?;
        for copy in self.copies.iter_mut().filter(|copy| layout.entries[copy.position].writable) {
            copy.same_at = None;
        }
        // The host is on no stream.
        if self.device.to_any().is_cpu() && !pairs.is_empty() {
            stream::finish(home)
        } else {
            Ok(())
        }
    }
}
