//! Leaves a hollow tensor's values in the file that is loaded, and notes where a stage's weights came from.

use std::{hash::BuildHasher, path::Path, sync::Arc};

use rustc_hash::{FxBuildHasher, FxHashMap};
use tch::Kind;

use super::cannot;
use super::convert::Conversion;
use super::files::Files;
use super::read::{Read, write_model};
use super::shard::Shard;
use super::stored::StoredTensor;
use super::values::Values;
use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::autograd::mark_written;
use crate::sys::block::allocate;
use crate::sys::hollow::{self, InFile, Origin, Run};

/// As [`write_model`], but that a hollow tensor which can rest in the file does.
pub(super) fn load(
    files: &Files<'_>,
    reads: Vec<Read<'_>>,
    progress: Option<&mut (dyn FnMut(u64, u64) + '_)>,
) -> Result<()> {
    let (mut shards, mut origins) = (FxHashMap::default(), Vec::new());
    let mut written = Vec::with_capacity(reads.len());
    for read in reads {
        let Read { row, values: Values { stored, conversion, to }, .. } = read;
        let meta = row.meta()?;
        meta.note().inspect(|note| note.set_loaded((&stored.key, stored.offset)));
        if meta.is_elsewhere() {
            continue;
        }
        let may_rest = meta.hollow || row.in_stage && row.parameter;
        let shard = (may_rest && meta.is_whole() && !row.shares_storage).then(|| {
            let closed = || files.shard(stored).closed().map(Arc::new);
            shards.entry(stored.shard).or_insert_with(closed).clone()
        });
        if let Some(shard) = shard.flatten() {
            origins
                .push((row, Arc::new(Resting { shard, stored: stored.clone(), conversion, to })));
            if meta.hollow {
                continue;
            }
        } else if meta.hollow && read.fills.is_some() {
            meta.fill(&allocate(&[meta.elements], to, AnyDevice::Cpu(0))?)?;
        }
        written.push(read);
    }
    write_model(files, written, progress)?;
    origins.into_iter().try_for_each(|(row, origin)| match row.meta()? {
        meta if meta.hollow => mark_written(&row.tensor).map(|()| meta.set_origin(origin)),
        _ => hollow::remember(&row.tensor, origin),
    })
}

struct Resting {
    /// It is not kept open, so that a file which is deleted gives its space back.
    shard: Arc<Shard<'static>>,
    stored: StoredTensor,
    conversion: Conversion,
    to: Kind,
}

impl Resting {
    fn as_values(&self) -> Values<'_> {
        Values { stored: &self.stored, conversion: self.conversion, to: self.to }
    }

    fn naming_file<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| cannot("read the weights that rest in", self.shard.path(), error))
    }
}

impl Origin for Resting {
    fn values(&self) -> Result<tch::Tensor> {
        let values = self.as_values();
        let read = self.naming_file(values.read(&self.shard, 0..values.elements()));
        self.check_unchanged().and(read)
    }

    fn fingerprint(&self) -> Option<u64> {
        Some(FxBuildHasher.hash_one((self.shard.identity(), self.stored.offset, &self.stored.key)))
    }

    fn file(&self) -> Option<&dyn InFile> {
        Some(self)
    }

    fn open(&self) -> Result<Option<Run>> {
        let (Conversion::Cast(kind), false) = (self.conversion, self.as_values().is_staged())
        else {
            return Ok(None);
        };
        let file = self.naming_file(self.shard.open())?;
        Ok(Some(Run { file, offset: self.stored.offset, kind }))
    }
}

impl InFile for Resting {
    fn check_unchanged(&self) -> Result<()> {
        self.naming_file(self.shard.check_unchanged())
    }

    fn outlast_save(&self, path: &Path) -> Result<()> {
        let own = self.shard.path();
        let same = |own: &Path| {
            own.canonicalize().is_ok_and(|own| path.canonicalize().is_ok_and(|path| own == path))
        };
        if self.shard.stays_open() || !(same(own) || own.parent().is_some_and(same)) {
            return Ok(());
        }
        self.naming_file(self.shard.keep_open())
    }
}
