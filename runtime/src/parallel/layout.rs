//! What each of a model's leaves is to its replicas.

use std::hash::BuildHasher;
use std::{ops::Deref, sync::Arc};

use rustc_hash::FxBuildHasher;

use super::division::{self, OUTSIDE, Owners};
use super::options::Settings;
use crate::device::{AnyDevice, Placement};
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::inspect::{Id, inspect};
use crate::sys::read_only::Storages;
use crate::tree::{Moves, Node, Path, TensorEntry, Tree, table};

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
    /// The position of its stage, among those that are in no other.
    pub stage: Option<usize>,
    /// If it is sharded, who has it, and the unit that it is gathered with.
    pub owner: Option<usize>,
    pub unit: usize,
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
type Identity = (Id, Id, bool, u64, Option<usize>);

/// Calls `visit` for each defined tensor of `model`. Returns the number of stages that are in no other.
fn each_identity(model: &dyn Tree<Moves>, mut visit: impl FnMut(Identity)) -> Result<usize> {
    let mut stages = 0;
    model.walk(&Path::ROOT, &mut |at, node| {
        stages += usize::from(matches!(node, Node::Stage(_)) && !at.in_stage);
        let Node::Tensor(leaf) = node else { return Ok(()) };
        let meta = inspect(leaf.tch).map_err(|error| error.at(at))?;
        if meta.defined() {
            let form = FxBuildHasher.hash_one((meta.offset, meta.sizes(), meta.strides()));
            visit((meta.id, meta.storage, meta.trainable, form, at.in_stage.then(|| stages - 1)));
        }
        Ok(())
    })?;
    Ok(stages)
}

/// A model's defined leaves, in walking order.
pub(super) struct Layout {
    pub entries: Vec<ModelLeaf>,
    identities: Vec<Identity>,
    /// The storages of the parameters that no forward pass may write.
    pub constant: Storages,
    /// Lines that all ranks must have alike: the settings, each leaf, and what each stage gathers.
    pub description: Arc<str>,
    pub hash: u64,
    pub settings: Settings,
    /// The units of each stage.
    pub stages: Vec<Vec<usize>>,
}

impl Layout {
    pub fn of(model: &dyn Tree<Moves>, settings: Settings, owners: &Owners) -> Result<Self> {
        let (rows, mut description) = (table(model)?, format!("{settings:?}\n"));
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
                description += &format!("{path:?}, {class} {kind} {:?}", meta.sizes());
                description.extend(owners.get(&meta.id).map(|owner| format!(", held by {owner}")));
                description += "\n";
            }
            classes.push((class, leader.unwrap_or(classes.len())));
        }
        let mut identities = Vec::with_capacity(rows.len());
        let stages = each_identity(model, |identity| identities.push(identity))?;
        let leaf = |((row, (class, leader)), &(id, .., stage)): (_, &Identity)| ModelLeaf {
            row,
            class,
            leader,
            writable: matches!(class, Class::Buffer | Class::Transient),
            stage,
            owner: owners.get(&id).copied().filter(|_| class != Class::Follower),
            unit: OUTSIDE,
        };
        let mut entries = Vec::from_iter(rows.into_iter().zip(classes).zip(&identities).map(leaf));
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
        let stages = division::form_units(&mut entries, stages, settings);
        for (stage, units) in stages.iter().enumerate().filter(|(_, units)| !units.is_empty()) {
            description += &format!("stage {stage}, which gathers {units:?}\n");
        }
        let (hash, description) = (super::vote::hash(&description), description.into());
        Ok(Self { identities, entries, constant, description, hash, settings, stages })
    }

    /// The layout of `model`, whose tensors keep the owners that they have here.
    pub fn next(&self, model: &dyn Tree<Moves>) -> Result<Self> {
        let entries = self.entries.iter().zip(&self.identities);
        let owners = entries.filter_map(|(entry, identity)| Some((identity.0, entry.owner?)));
        Self::of(model, self.settings, &owners.collect())
    }

    /// Whether `model` still has the leaves that it had.
    pub fn fits(&self, model: &dyn Tree<Moves>) -> Result<bool> {
        let (mut known, mut same) = (self.identities.iter(), true);
        let stages = each_identity(model, |identity| same &= known.next() == Some(&identity))?;
        Ok(same && known.next().is_none() && stages == self.stages.len())
    }

    /// The lowest rank that has `entry`, unless all have it.
    pub fn holder(&self, entry: &ModelLeaf) -> Option<usize> {
        entry.owner.filter(|_| self.settings.ranks > 1)
    }

    /// The leaves that `keep` accepts, with their positions.
    pub fn those(&self, keep: fn(&ModelLeaf) -> bool) -> impl Iterator<Item = (usize, &ModelLeaf)> {
        self.entries.iter().enumerate().filter(move |(_, entry)| keep(entry))
    }

    pub fn trainable(&self) -> impl Iterator<Item = (usize, &ModelLeaf)> {
        self.those(|entry| entry.class == Class::Trainable)
    }
}
