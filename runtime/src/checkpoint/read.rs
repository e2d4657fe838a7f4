//! Reads tensors' data: to check it, and to load it.

use tch::Kind;

use super::files::{Files, Stored};
use crate::error::{Error, Result};
use crate::inventory::Entry;
use crate::sys::inspect::{Id, inspect};
use crate::transfer::{self, Overwrite};

/// How many elements a check holds in memory at a time.
const PIECE: usize = 1 << 20;

/// About how many bytes are read between two reports of progress.
const BATCH: usize = 32 << 20;

/// A file's tensor, and the model's tensor that it fits.
#[derive(Clone, Copy)]
pub(super) struct Read<'a> {
    pub entry: &'a Entry,
    pub stored: &'a Stored,
    pub from: Kind,
    pub to: Kind,
    /// The tensor's storage, if this writes all of it.
    pub fills: Option<Id>,
    pub may_overlap: bool,
}

impl<'a> Read<'a> {
    fn overwrite(&self, files: &'a Files) -> Overwrite<'a> {
        let source = files.source(self.stored, 0);
        Overwrite { tensor: &self.entry.tensor, source, kind: self.from }
    }

    /// The values in the model's dtype, a piece at a time.
    fn pieces(self, files: &'a Files) -> impl Iterator<Item = Result<tch::Tensor>> {
        let width = self.from.elt_size_in_bytes();
        let elements = self.stored.bytes() / width;
        (0..elements).step_by(PIECE).map(move |start| {
            let source = files.source(self.stored, start * width);
            let sizes = [PIECE.min(elements - start) as i64];
            transfer::read(source, &sizes, self.from, self.to)
        })
    }
}

/// Whether two reads into one tensor would write the same bits.
pub(super) fn same_values(files: &Files, a: &Read<'_>, b: &Read<'_>) -> Result<bool> {
    if std::ptr::eq(a.stored, b.stored) {
        return Ok(true);
    }
    for (a, b) in a.pieces(files).zip(b.pieces(files)) {
        if inspect(&a?)?.host_bytes()? != inspect(&b?)?.host_bytes()? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether every byte is one that a `bool` may be.
pub(super) fn all_bools(files: &Files, read: &Read<'_>) -> Result<bool> {
    for piece in read.pieces(files) {
        if inspect(&piece?)?.host_bytes()?.iter().fold(0, |bits, byte| bits | byte) > 1 {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The pairs of reads into overlapping views that disagree on an element.
pub(super) fn contradictions(files: &Files, reads: &[Read<'_>]) -> Result<Vec<(usize, usize)>> {
    transfer::contradictions(&reads.iter().map(|read| read.overwrite(files)).collect::<Vec<_>>())
}

/// Writes the model. `progress` gets the bytes done and the total.
pub(super) fn carry_out(
    files: &Files,
    mut reads: Vec<Read<'_>>,
    mut progress: Option<&mut (dyn FnMut(u64, u64) + '_)>,
) -> Result<()> {
    // The order of the file, in which a disk reads fastest.
    reads.sort_unstable_by_key(|read| std::ptr::from_ref(read.stored));
    let batch_bytes = if progress.is_some() { BATCH } else { usize::MAX };
    let total: usize = reads.iter().map(|read| read.stored.bytes()).sum();
    let mut report = |done: usize| progress.iter_mut().for_each(|f| f(done as u64, total as u64));
    report(0);
    files.check_unchanged()?;

    let mut write = || {
        let (mut batch, mut reported, mut done) = (Vec::new(), 0, 0);
        for (index, read) in reads.iter().enumerate() {
            batch.push(read.overwrite(files));
            done += read.stored.bytes();
            if done - reported >= batch_bytes || index + 1 == reads.len() {
                transfer::overwrite(&std::mem::take(&mut batch))?;
                files.check_unchanged()?;
                report(done);
                reported = done;
            }
        }
        Ok(())
    };
    write().map_err(|error: Error| {
        Error::new(error.kind(), format!("{error}; the model is now partly loaded"))
    })
}
