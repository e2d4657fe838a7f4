//! Checkpoints: safetensors files with PyTorch's key names.
//!
//! A load finds the files ([`files`]), reads their headers ([`header`]), translates the keys
//! ([`keys`]), pairs them with the model's tensors ([`plan`], [`mismatch`]), and only then reads
//! the data ([`read`]). A save ([`write`]) goes through a temporary file ([`atomic`]).

mod atomic;
mod files;
mod header;
mod keys;
mod mismatch;
mod options;
mod plan;
mod read;
mod write;

use std::{fmt::Display, io, path::Path};

pub use options::{Checkpoint, LeftOut};
use rustc_hash::FxHashMap;
pub(crate) use write::save;

use crate::error::{Error, ErrorKind, Result};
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
    Error::new(error.kind(), format!("{context}: {error}"))
}

/// A tensor of the model that a checkpoint may hold.
struct Slot<'m> {
    entry: &'m Entry,
    facts: Facts<'m>,
    /// The first slot with the very same elements, which may be this one.
    first: usize,
    /// A stored view, which is not saved, and which a file need not hold.
    follows: bool,
}

/// The slots of a model, and the position of each path among them.
fn slots(entries: &[Entry]) -> Result<(Vec<Slot<'_>>, FxHashMap<&str, usize>)> {
    let mut slots = Vec::<Slot<'_>>::with_capacity(entries.len());
    let mut by_path = FxHashMap::with_capacity_and_hasher(entries.len(), Default::default());
    let mut by_start = FxHashMap::<_, smallvec::SmallVec<[usize; 1]>>::default();
    by_start.reserve(entries.len());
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
        let alike = by_start.entry((facts.storage, facts.offset, follows)).or_default();
        let same = |&other: &usize| {
            let other = &slots[other].facts;
            (other.sizes(), other.strides(), other.kind())
                == (facts.sizes(), facts.strides(), facts.kind())
        };
        let first = alike.iter().copied().find(same).unwrap_or_else(|| {
            alike.push(slots.len());
            slots.len()
        });
        slots.push(Slot { entry, facts, first, follows });
    }
    Ok((slots, by_path))
}
