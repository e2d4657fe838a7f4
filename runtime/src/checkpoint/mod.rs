//! Checkpoints: safetensors files with PyTorch's key names, and the files of `torch.save`.

// A load finds the files (`folder`, `files`), lists their tensors (`header`, `torch`), translates the
// keys (`keys`), pairs them with the model's tensors (`plan`, `convert`, `mismatch`), and only then
// writes the model (`read`, `values`) or leaves its weights in the file (`resting`).
// A save (`saving`, `write`) goes through temporary files (`atomic`, `sharded`).

mod atomic;
mod contents;
mod convert;
mod fields;
mod files;
mod folder;
mod header;
mod keys;
mod mismatch;
mod options;
mod output;
mod plan;
mod read;
mod resting;
mod room;
mod saving;
mod shard;
mod sharded;
mod single;
mod stored;
mod torch;
mod values;
mod write;

use std::path::Path;

pub(crate) use fields::{row_at, rows_to_save};
pub use options::Checkpoint;
pub use plan::LeftOut;
use rustc_hash::FxHashMap;
pub use saving::SaveOptions;
pub(crate) use sharded::{Alone, Writers};
pub use stored::StoredTensor;
use tch::Kind;
pub(crate) use write::{save, save_rows};

use crate::error::{Error, ErrorKind, Result};
use crate::sys::inspect::{Dims, TensorMeta};
use crate::tree::{TensorEntry, repeated_path};

/// The error for a file that is damaged or does not fit.
fn refused(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Checkpoint, message)
}

/// Says which file an error is about.
fn cannot(verb: &str, path: &Path, error: Error) -> Error {
    error.within(format_args!("cannot {verb} {}", path.display()))
}

/// A tensor of the model that a checkpoint may hold.
struct ModelTensor<'m> {
    row: &'m TensorEntry,
    meta: TensorMeta<'m>,
    kind: Kind,
    /// The first tensor with the very same elements, which may be this one.
    first: usize,
}

/// The tensors of a model, and the position of each path among them.
fn targets(rows: &[TensorEntry]) -> Result<(Vec<ModelTensor<'_>>, FxHashMap<&str, usize>)> {
    let mut targets = Vec::<ModelTensor<'_>>::with_capacity(rows.len());
    let mut by_path = FxHashMap::with_capacity_and_hasher(rows.len(), Default::default());
    let mut firsts = FxHashMap::default();
    for row in rows.iter().filter(|row| !row.transient) {
        let (index, meta) = (targets.len(), row.meta()?);
        if !meta.strided {
            let message = "safetensors holds only dense tensors: convert it, or mark the field `#[typetorch(transient)]`";
            return Err(Error::new(ErrorKind::Invalid, message).at(&row.path));
        }
        if by_path.insert(row.path.as_str(), index).is_some() {
            return Err(repeated_path(&row.path));
        }
        let kind = meta.kind().map_err(|error| error.at(&row.path))?;
        // A file also stores once what is no tie to autograd, such as a weight and its `detach()`.
        let elements = (
            meta.storage,
            meta.offset,
            Dims::from(meta.sizes()),
            Dims::from(meta.strides()),
            kind,
            row.is_saved(),
        );
        let first = *firsts.entry(elements).or_insert(index);
        targets.push(ModelTensor { row, meta, kind, first });
    }
    Ok((targets, by_path))
}
