//! What each of a model's leaves is to its replicas.

use std::hash::BuildHasher;
use std::sync::Arc;

use rustc_hash::FxBuildHasher;

use crate::device::AnyDevice;
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::inventory::inventory;
use crate::sys::frozen;
use crate::sys::inspect::{Facts, Id, inspect};
use crate::sys::read_only::Storages;
use crate::sys::tensors::SyncTensor;
use crate::tree::{Merge, Moves, Role, Walk, each_tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Trainable,
    Frozen,
    /// Saved with the model, and merged after a step.
    Buffer,
    /// Handed to the replicas, and never taken back.
    Transient,
    /// A second handle or a stored view: it needs no care of its own.
    Follower,
}

pub(super) struct Entry {
    pub path: String,
    pub class: Class,
    /// A handle on the model's own tensor.
    pub tensor: SyncTensor,
    /// The device that its type names, if it does. It is there in every replica.
    pub pinned: Option<AnyDevice>,
    pub transient: bool,
    /// A forward pass may write it: it is no parameter, or one that is in a cell.
    pub writable: bool,
    pub merge: Option<Merge>,
    /// The position of the leaf that it follows, or its own.
    pub leader: usize,
    /// The position of the first handle on the same tensor, unless this is the first.
    pub tie: Option<usize>,
}

impl Entry {
    /// Whether it is in a checkpoint, and so must be the same on all ranks.
    pub fn is_state(&self) -> bool {
        matches!(self.class, Class::Trainable | Class::Frozen | Class::Buffer)
    }

    /// Whether the model takes back what the replicas write to it.
    pub fn is_merged(&self) -> bool {
        self.writable && self.is_state()
    }
}

/// Changes if a leaf is replaced, laid out anew, frozen or unfrozen.
type Identity = (Id, Id, bool, u64);

fn identity(facts: &Facts<'_>) -> Identity {
    let form = FxBuildHasher.hash_one((facts.offset, facts.sizes(), facts.strides()));
    (facts.id, facts.storage, facts.trainable, form)
}

/// A model's defined leaves, in walking order.
pub(super) struct Layout {
    pub entries: Vec<Entry>,
    identities: Vec<Identity>,
    /// The storages of the parameters that no forward pass may write.
    pub constant: Storages,
    /// A line for each leaf that all ranks must have alike.
    pub description: String,
}

impl Layout {
    pub fn of(model: &dyn Walk<Moves>) -> Result<Self> {
        let (leaves, mut description) = (inventory(model)?, String::new());
        let mut entries = Vec::<Entry>::with_capacity(leaves.len());
        for leaf in &leaves {
            let (facts, path) = (leaf.facts()?, &leaf.path);
            let leader = leaf.view_of.or(leaf.tie);
            let class = match (leader, leaf.parameter) {
                (Some(_), _) => Class::Follower,
                (_, true) if !facts.strided => {
                    let message = "a replica's parameter cannot be sparse";
                    return Err(Error::new(ErrorKind::Invalid, message).at(path));
                }
                (_, true) if facts.trainable => Class::Trainable,
                (_, true) => Class::Frozen,
                _ if leaf.role == Role::Raw && frozen::is_marked(&leaf.tensor)? => Class::Frozen,
                _ if leaf.transient || !facts.strided => Class::Transient,
                _ => Class::Buffer,
            };
            if let Some(leader) = leader {
                description += &format!("{path:?}, tied to {:?}\n", leaves[leader].path);
            } else if class != Class::Transient {
                let (kind, class) =
                    (dtype::name(facts.kind()?), format!("{class:?}").to_lowercase());
                description += &format!("{path:?}, {class} {kind} {:?}\n", facts.sizes());
            }
            entries.push(Entry {
                path: path.clone(),
                class,
                tensor: SyncTensor::new(leaf.tensor.shallow_clone()),
                pinned: leaf.pinned.then_some(leaf.device),
                transient: leaf.transient,
                writable: matches!(class, Class::Buffer | Class::Transient),
                merge: leaf.merge,
                leader: leader.unwrap_or(entries.len()),
                tie: leaf.tie,
            });
        }
        for (position, leaf) in leaves.iter().enumerate().filter(|(_, leaf)| leaf.in_cell) {
            let leader = entries[position].leader;
            entries[leader].writable |= leaf.view_of.is_none();
        }
        let facts = leaves.iter().map(|leaf| leaf.facts()).collect::<Result<Vec<_>>>()?;
        let constant =
            entries.iter().zip(&facts).filter(|(entry, _)| entry.is_state() && !entry.writable);
        let constant = Arc::new(constant.map(|(_, facts)| facts.storage).collect());
        Ok(Self {
            identities: facts.iter().map(identity).collect(),
            entries,
            constant,
            description,
        })
    }

    /// Whether `model` still has the leaves that it had.
    pub fn fits(&self, model: &dyn Walk<Moves>) -> Result<bool> {
        let (mut known, mut same) = (self.identities.iter(), true);
        each_tensor(model, |_, leaf| {
            let facts = inspect(leaf.tch)?;
            same &= !facts.defined() || known.next() == Some(&identity(&facts));
            Ok(())
        })?;
        Ok(same && known.next().is_none())
    }

    /// The leaves that `keep` accepts, with their positions.
    pub fn those(&self, keep: fn(&Entry) -> bool) -> impl Iterator<Item = (usize, &Entry)> {
        self.entries.iter().enumerate().filter(move |(_, entry)| keep(entry))
    }

    pub fn trainable(&self) -> impl Iterator<Item = (usize, &Entry)> {
        self.those(|entry| entry.class == Class::Trainable)
    }
}
