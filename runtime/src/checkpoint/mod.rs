//! Checkpoints: safetensors files with PyTorch's key names.
//!
//! A load finds the files ([`files`]), reads their headers ([`header`]), translates the keys
//! ([`keys`]), pairs them with the model's tensors ([`plan`], [`convert`], [`mismatch`]), and only
//! then writes the model ([`read`]). A save ([`write`]) goes through a temporary file ([`atomic`]).

mod atomic;
mod convert;
mod files;
mod header;
mod keys;
mod mismatch;
mod offers;
mod options;
mod output;
mod plan;
mod read;
mod room;
mod shard;
mod single;
mod write;

use std::{fmt::Display, io, path::Path};

pub use options::{Checkpoint, LeftOut};
use rustc_hash::FxHashMap;
use tch::Kind;
pub(crate) use write::save;

use crate::error::{Error, ErrorKind, Result, printable};
use crate::inventory::Entry;
use crate::sys::inspect::Facts;

/// The error for a file that is damaged or does not fit.
fn refused(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Checkpoint, message)
}

fn io_error(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, error.to_string())
}

/// Says which file an error is about.
fn cannot(verb: &str, path: &Path, error: Error) -> Error {
    prefixed(format_args!("cannot {verb} {}", path.display()), error)
}

fn prefixed(context: impl Display, error: Error) -> Error {
    Error::new(error.kind(), format!("{}: {error}", printable(&context.to_string())))
}

/// A tensor of the model that a checkpoint may hold.
struct Slot<'m> {
    entry: &'m Entry,
    facts: Facts<'m>,
    kind: Kind,
    /// The first slot with the very same elements, which may be this one.
    first: usize,
    /// A stored view, which is not saved, and which a file need not hold.
    follows: bool,
    /// Another slot is on its storage.
    shared: bool,
}

/// The slots of a model, and the position of each path among them.
fn slots(entries: &[Entry]) -> Result<(Vec<Slot<'_>>, FxHashMap<&str, usize>)> {
    let mut slots = Vec::<Slot<'_>>::with_capacity(entries.len());
    let mut by_path = FxHashMap::with_capacity_and_hasher(entries.len(), Default::default());
    let mut by_storage = FxHashMap::with_capacity_and_hasher(entries.len(), Default::default());
    for entry in entries.iter().filter(|entry| !entry.transient) {
        let fail = |message: &str| Err(Error::new(ErrorKind::Invalid, message).at(&entry.path));
        let facts = entry.facts()?;
        if !facts.strided {
            return fail(
                "safetensors holds only dense tensors: convert it, or mark the field `#[typetorch(transient)]`",
            );
        }
        if by_path.insert(entry.path.as_str(), slots.len()).is_some() {
            return fail("two tensors have this path: rename a field or a map's key");
        }
        let follows = entry.view_of.is_some_and(|base| !entries[base].transient);
        let (index, kind) = (slots.len(), facts.kind().map_err(|error| error.at(&entry.path))?);
        slots.push(Slot { entry, facts, kind, first: index, follows, shared: false });
        if let Some(other) = by_storage.insert(facts.storage, index) {
            (slots[other].shared, slots[index].shared) = (true, true);
        }
    }
    let mut firsts = FxHashMap::default();
    for (index, slot) in slots.iter_mut().enumerate().filter(|(_, slot)| slot.shared) {
        let Slot { facts, kind, follows, .. } = *slot;
        let form = (facts.offset, facts.sizes().to_vec(), facts.strides().to_vec(), kind);
        slot.first = *firsts.entry((facts.storage, form, follows)).or_insert(index);
    }
    Ok((slots, by_path))
}
