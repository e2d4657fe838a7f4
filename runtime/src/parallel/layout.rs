//! What each of a model's leaves is to its replicas.

use std::hash::BuildHasher;
use std::{ops::Deref, sync::Arc};

use rustc_hash::FxBuildHasher;

use crate::device::{AnyDevice, Placement};
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::inspect::{Id, TensorMeta, inspect};
use crate::sys::read_only::Storages;
use crate::tree::{Moves, TensorEntry, Tree, each_tensor, table};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Trainable,
    Frozen,
    /// Saved with the model, and merged after a step.
    Buffer,
    /// Handed to the replicas, and never taken back.
    Transient,
    /// A second handle or a stored view: it is copied and updated through its `leader`.
    Follower,
}

/// A row of the model's table, which it dereferences to.
pub(super) struct ModelLeaf {
    row: TensorEntry,
    pub class: Class,
    /// A forward pass may write it: it is no parameter, or one that is in a cell.
    pub writable: bool,
    /// The position of the leaf that it follows, or its own.
    pub leader: usize,
}

impl Deref for ModelLeaf {
    type Target = TensorEntry;

    fn deref(&self) -> &TensorEntry {
        &self.row
    }
}

impl ModelLeaf {
    /// The device that its type names, if it does. It is there in every replica.
    pub fn pinned(&self) -> Option<AnyDevice> {
        matches!(self.declared.placement, Placement::Fixed(_)).then_some(self.device)
    }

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

fn identity(meta: &TensorMeta<'_>) -> Identity {
    let form = FxBuildHasher.hash_one((meta.offset, meta.sizes(), meta.strides()));
    (meta.id, meta.storage, meta.trainable, form)
}

/// A model's defined leaves, in walking order.
pub(super) struct Layout {
    pub entries: Vec<ModelLeaf>,
    identities: Vec<Identity>,
    /// The storages of the parameters that no forward pass may write.
    pub constant: Storages,
    /// A line for each leaf that all ranks must have alike.
    pub description: String,
}

impl Layout {
    pub fn of(model: &dyn Tree<Moves>) -> Result<Self> {
        let (rows, mut description) = (table(model)?, String::new());
        let mut classes = Vec::with_capacity(rows.len());
        for row in &rows {
            let (meta, path, leader) = (row.meta()?, &row.path, row.view_of.or(row.tie));
            let class = match (leader, row.parameter) {
                (Some(_), _) => Class::Follower,
                (_, true) if !meta.strided => {
                    let message = "a replica's parameter cannot be sparse";
                    return Err(Error::new(ErrorKind::Invalid, message).at(path));
                }
                (_, true) if meta.trainable => Class::Trainable,
                (_, true) => Class::Frozen,
                _ if row.transient || !meta.strided => Class::Transient,
                _ => Class::Buffer,
            };
            if let Some(leader) = leader {
                description += &format!("{path:?}, tied to {:?}\n", rows[leader].path);
            } else if class != Class::Transient {
                let (kind, class) =
                    (dtype::name(meta.kind()?), format!("{class:?}").to_lowercase());
                description += &format!("{path:?}, {class} {kind} {:?}\n", meta.sizes());
            }
            classes.push((class, leader.unwrap_or(classes.len())));
        }
        let identities =
            rows.iter().map(|row| Ok(identity(&row.meta()?))).collect::<Result<Vec<_>>>()?;
        let leaf = |(row, (class, leader))| ModelLeaf {
            row,
            class,
            leader,
            writable: matches!(class, Class::Buffer | Class::Transient),
        };
        let mut entries: Vec<_> = rows.into_iter().zip(classes).map(leaf).collect();
        for position in 0..entries.len() {
            let (leader, in_cell) = (
                entries[position].leader,
                entries[position].in_cell && entries[position].view_of.is_none(),
            );
            entries[leader].writable |= in_cell;
        }
        let constant = entries
            .iter()
            .zip(&identities)
            .filter(|(entry, _)| entry.is_state() && !entry.writable);
        let constant = Arc::new(constant.map(|(_, identity)| identity.1).collect());
        Ok(Self { identities, entries, constant, description })
    }

    /// Whether `model` still has the leaves that it had.
    pub fn fits(&self, model: &dyn Tree<Moves>) -> Result<bool> {
        let (mut known, mut same) = (self.identities.iter(), true);
        each_tensor(model, |_, leaf| {
            let meta = inspect(leaf.tch)?;
            same &= !meta.defined() || known.next() == Some(&identity(&meta));
            Ok(())
        })?;
        Ok(same && known.next().is_none())
    }

    /// The leaves that `keep` accepts, with their positions.
    pub fn those(&self, keep: fn(&ModelLeaf) -> bool) -> impl Iterator<Item = (usize, &ModelLeaf)> {
        self.entries.iter().enumerate().filter(move |(_, entry)| keep(entry))
    }

    pub fn trainable(&self) -> impl Iterator<Item = (usize, &ModelLeaf)> {
        self.those(|entry| entry.class == Class::Trainable)
    }
}
