//! What each of a model's leaves is to its replicas, and checking that all ranks have one model.

use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::World;
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::inspect::{Id, inspect};
use crate::transfer::assign;
use crate::tree::{Moves, Walk, each_tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Trainable,
    Frozen,
    /// Saved with the model, and merged after a step.
    Buffer,
    /// Handed to the replicas, and never taken back.
    Transient,
    /// Undefined, a second handle or a stored view: it needs no care of its own.
    Follower,
}

pub(super) struct Entry {
    pub path: String,
    pub class: Class,
    /// A handle on the model's own tensor.
    pub tensor: tch::Tensor,
    pub persistent: bool,
}

/// Changes if a leaf is replaced, frozen or unfrozen.
type Identity = (Id, Id, bool);

/// A model's leaves, in walking order.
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
        let mut parameters = FxHashMap::default();
        each_tensor(model, |at, leaf| {
            if leaf.is_parameter()? {
                parameters.entry(inspect(leaf.tch)?.id).or_insert_with(|| at.to_string());
            }
            Ok(())
        })?;

        let (mut entries, mut description, mut seen) =
            (Vec::new(), String::new(), FxHashMap::<Id, String>::default());
        each_tensor(model, |at, leaf| {
            let (facts, path) = (inspect(leaf.tch)?, at.to_string());
            let parameter = parameters.contains_key(&facts.id);
            let leader = seen.get(&facts.id).or(parameters.get(&facts.base).filter(|_| !parameter));
            let class = match () {
                () if leader.is_some() || !facts.defined() => Class::Follower,
                () if parameter && !facts.strided => {
                    return Err(Error::new(
                        ErrorKind::Invalid,
                        "a replica's parameter cannot be sparse",
                    ));
                }
                () if parameter && facts.trainable => Class::Trainable,
                () if parameter => Class::Frozen,
                () if at.transient || !facts.strided => Class::Transient,
                () => Class::Buffer,
            };
            match (class, leader) {
                (Class::Transient, _) | (Class::Follower, None) => {}
                (_, Some(leader)) => description += &format!("{path:?}, tied to {leader:?}\n"),
                _ => {
                    let (kind, class) =
                        (dtype::name(facts.kind()?), format!("{class:?}").to_lowercase());
                    description += &format!("{path:?}, {class} {kind} {:?}\n", facts.sizes());
                }
            }
            seen.entry(facts.id).or_insert_with(|| path.clone());
            entries.push(Entry {
                path,
                class,
                tensor: leaf.tch.shallow_clone(),
                persistent: !at.transient,
            });
            Ok(())
        })?;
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
