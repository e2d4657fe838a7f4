//! What each of a model's leaves is to its replicas, and checking that all ranks have one model.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use super::World;
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::inventory::inventory;
use crate::sys::frozen;
use crate::sys::inspect::{Id, inspect};
use crate::transfer::assign;
use crate::tree::{Moves, Role, Walk, each_tensor};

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
    pub tensor: tch::Tensor,
    pub transient: bool,
    /// The position of the leaf that it follows, or its own.
    pub leader: usize,
}

/// Changes if a leaf is replaced, frozen or unfrozen.
type Identity = (Id, Id, bool);

/// A model's defined leaves, in walking order.
pub(super) struct Layout {
    pub entries: Vec<Entry>,
    identities: Vec<Identity>,
    /// A line for each leaf that all ranks must have alike.
    description: String,
    /// A hash of that, small enough to be summed exactly.
    pub fingerprint: u32,
}

fn identities(model: &dyn Walk<Moves>) -> Result<Vec<Identity>> {
    let mut identities = Vec::new();
    each_tensor(model, |_, leaf| {
        let facts = inspect(leaf.tch)?;
        identities.push((facts.id, facts.storage, facts.trainable));
        Ok(())
    })?;
    Ok(identities)
}

impl Layout {
    pub fn of(model: &dyn Walk<Moves>) -> Result<Self> {
        let (leaves, mut description) = (inventory(model)?, String::new());
        let mut entries = Vec::with_capacity(leaves.len());
        for leaf in &leaves {
            let (facts, path) = (leaf.facts()?, &leaf.path);
            let leader = leaf.tie.or(leaf.view_of).map(|leader| &leaves[leader].path);
            let class = match (leader, leaf.parameter) {
                (Some(_), _) => Class::Follower,
                (_, true) if !facts.strided => {
                    return Err(Error::new(
                        ErrorKind::Invalid,
                        "a replica's parameter cannot be sparse",
                    )
                    .at(path));
                }
                (_, true) if facts.trainable => Class::Trainable,
                (_, true) => Class::Frozen,
                _ if leaf.role == Role::Raw && frozen::is_marked(&leaf.tensor)? => Class::Frozen,
                _ if leaf.transient || !facts.strided => Class::Transient,
                _ => Class::Buffer,
            };
            if let Some(leader) = leader {
                description += &format!(
                    "{path:?}, tied to {leader:?}
"
                );
            } else if class != Class::Transient {
                let (kind, class) =
                    (dtype::name(facts.kind()?), format!("{class:?}").to_lowercase());
                description += &format!(
                    "{path:?}, {class} {kind} {:?}
",
                    facts.sizes()
                );
            }
            entries.push(Entry {
                path: path.clone(),
                class,
                tensor: leaf.tensor.shallow_clone(),
                transient: leaf.transient,
                leader: leaf.view_of.or(leaf.tie).unwrap_or(entries.len()),
            });
        }
        let fingerprint = FxBuildHasher.hash_one(&description) as u32;
        Ok(Self { entries, identities: identities(model)?, description, fingerprint })
    }

    /// Whether `model` still has the leaves that it had.
    pub fn fits(&self, model: &dyn Walk<Moves>) -> Result<bool> {
        Ok(identities(model)? == self.identities)
    }

    /// The positions of the leaves of one class.
    pub fn positions(&self, class: Class) -> impl Iterator<Item = usize> {
        (0..self.entries.len()).filter(move |&position| self.entries[position].class == class)
    }

    /// Fails on every rank, naming the first difference, unless all have rank 0's layout.
    pub fn compare(&self, world: &World) -> Result<()> {
        let (_, theirs) = world.first_text(Some(&self.description))?.unwrap_or_default();
        fn lines(text: &str) -> impl Iterator<Item = &str> {
            text.lines().chain(["no more tensors"])
        }
        world.agree(
            match lines(&self.description).zip(lines(&theirs)).find(|(ours, theirs)| ours != theirs)
            {
                Some((ours, theirs)) => Err(Error::new(
                    ErrorKind::Replica,
                    format!(
                        "the ranks' models differ: where rank 0 has {theirs}, rank {} has {ours}",
                        world.rank()
                    ),
                )),
                None => Ok(()),
            },
        )
    }

    /// Gives every rank the parameters and buffers of rank 0.
    pub fn broadcast(&self, world: &World) -> Result<()> {
        let shared = |entry: &&Entry| {
            matches!(entry.class, Class::Trainable | Class::Frozen | Class::Buffer)
        };
        self.entries.iter().filter(shared).try_for_each(|entry| {
            let on_host = entry.tensor.f_detach()?.f_to_device(tch::Device::Cpu)?.f_contiguous()?;
            world.exchange(|collective| collective.broadcast(&on_host, 0))?;
            assign(&entry.tensor, &on_host)
        })
    }
}
