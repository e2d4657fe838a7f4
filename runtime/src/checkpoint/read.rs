//! Reads tensors' data: to check it, and to load it.

use std::sync::Arc;

use tch::Kind;

use super::convert::Conversion;
use super::files::Files;
use super::values::Values;
use crate::error::{Error, Result};
use crate::sys::inspect::{Id, inspect};
use crate::sys::medium::Medium;
use crate::transfer::{self, Overwrite, Source};
use crate::tree::TensorEntry;

/// About how many bytes are read between two reports of progress.
const BATCH: usize = 32 << 20;

/// A file's tensor, and the model's tensor that it fits.
#[derive(Clone, Copy)]
pub(super) struct Read<'a> {
    pub row: &'a TensorEntry,
    pub values: Values<'a>,
    /// The tensor's storage, if this writes all of it.
    pub fills: Option<Id>,
    pub may_overlap: bool,
}

/// Where the elements of a read are taken from.
enum Data<'a> {
    /// An open file, the place in it, and their dtype there.
    File(Arc<Medium<'a>>, u64, Kind),
    /// A vector on the host, in the model's dtype.
    Memory(tch::Tensor),
}

impl Read<'_> {
    /// The elements in their file if `in_file` allows that and a cast converts them, else in memory.
    fn data<'f>(&self, files: &Files<'f>, in_file: bool) -> Result<Data<'f>> {
        let values @ Values { stored, .. } = self.values;
        match values.conversion {
            Conversion::Cast(from) if in_file && !values.is_staged() => {
                Ok(Data::File(files.medium(stored)?, stored.offset, from))
            }
            _ => values.read(files.shard(stored), 0..values.elements()).map(Data::Memory),
        }
    }

    fn overwrite<'d>(&'d self, data: &'d Data<'_>) -> Result<Overwrite<'d>> {
        let (source, kind) = match data {
            Data::File(file, offset, kind) => (Source::File { file, offset: *offset }, *kind),
            Data::Memory(values) => (Source::Memory(inspect(values)?.bytes()?), self.values.to),
        };
        Ok(Overwrite { tensor: &self.row.tensor, source, kind })
    }
}

fn overwrites<'d>(reads: &'d [Read<'_>], data: &'d [Data<'_>]) -> Result<Vec<Overwrite<'d>>> {
    reads.iter().zip(data).map(|(read, data)| read.overwrite(data)).collect()
}

/// Whether two reads into one tensor would write the same bits.
pub(super) fn same_values(files: &Files<'_>, a: Values<'_>, b: Values<'_>) -> Result<bool> {
    if a.stored.is_same(b.stored) {
        return Ok(true);
    }
    for range in if b.stored.view.is_some() { b } else { a }.pieces() {
        let [a, b] = [a, b].map(|one| one.read(files.shard(one.stored), range.clone()));
        if !transfer::same_bits(&a?, &b?)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The pairs of reads into overlapping views that disagree on an element.
pub(super) fn contradictions(files: &Files<'_>, reads: &[Read<'_>]) -> Result<Vec<(usize, usize)>> {
    // These are all needed at once, and may be in more shards than a process can open.
    let data =
        reads.iter().map(|read| read.data(files, files.shard(read.values.stored).stays_open()));
    transfer::contradictions(&overwrites(reads, &data.collect::<Result<Vec<_>>>()?)?)
}

/// Writes the model. `progress` gets the bytes done and the total.
pub(super) fn write_model(
    files: &Files<'_>,
    mut reads: Vec<Read<'_>>,
    mut progress: Option<&mut (dyn FnMut(u64, u64) + '_)>,
) -> Result<()> {
    // The order of the file, in which a disk reads fastest.
    reads.sort_unstable_by_key(|read| std::ptr::from_ref(read.values.stored));
    let batch_bytes = if progress.is_some() { BATCH } else { usize::MAX };
    let total: usize = reads.iter().map(|read| read.values.stored.bytes).sum();
    let mut report = |done: usize| progress.iter_mut().for_each(|f| f(done as u64, total as u64));
    report(0);
    files.check_unchanged()?;

    let mut write = || {
        let (mut first, mut reported, mut done, mut converted) = (0, 0, 0, 0);
        for (index, read) in reads.iter().enumerate() {
            done += read.values.stored.bytes;
            converted += usize::from(read.values.is_staged()) * read.values.stored.bytes;
            let ends_shard = reads
                .get(index + 1)
                .is_none_or(|next| next.values.stored.shard != read.values.stored.shard);
            if ends_shard || done - reported >= batch_bytes || converted >= BATCH {
                write_batch(files, &reads[first..=index])?;
                report(done);
                (first, reported, converted) = (index + 1, done, 0);
            }
        }
        Ok(())
    };
    write().map_err(|error: Error| {
        error.reworded(|text| format!("{text}; the model is now partly loaded"))
    })
}

/// Carries out `reads`, which are from one shard.
fn write_batch(files: &Files<'_>, reads: &[Read<'_>]) -> Result<()> {
    let shard = files.shard(reads[0].values.stored);
    // While this is open, every read shares it.
    let _open = shard.open()?;
    let data = reads.iter().map(|read| read.data(files, true)).collect::<Result<Vec<_>>>()?;
    transfer::overwrite(&overwrites(reads, &data)?)?;
    shard.check_unchanged()
}
