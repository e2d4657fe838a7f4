//! Reads tensors' data: to check it, and to load it.

use std::{ops::Range, sync::Arc};

use tch::Kind;

use super::convert::{self, Conversion};
use super::files::Files;
use super::refused;
use super::stored::StoredTensor;
use crate::dtype;
use crate::error::{Error, Result};
use crate::shape::length::saturate;
use crate::sys::inspect::{Id, inspect};
use crate::transfer::{self, Medium, Overwrite, Source};
use crate::tree::TensorEntry;

/// How many elements a check holds in memory at a time.
const PIECE: usize = 1 << 20;

/// About how many bytes are read between two reports of progress.
const BATCH: usize = 32 << 20;

/// A file's tensor, and the model's tensor that it fits.
#[derive(Clone, Copy)]
pub(super) struct Read<'a> {
    pub row: &'a TensorEntry,
    pub stored: &'a StoredTensor,
    pub conversion: Conversion,
    pub to: Kind,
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
    fn elements(&self) -> usize {
        self.stored.shape.iter().product()
    }

    /// The ranges of elements that a check takes in turn.
    fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let elements = self.elements();
        let piece = if self.stored.view.is_some() { elements.max(1) } else { PIECE };
        (0..elements).step_by(piece).map(move |start| start..elements.min(start + piece))
    }

    /// Some of the file's elements, cast to `kind` if that is given.
    fn stored(
        &self,
        files: &Files<'_>,
        range: Range<usize>,
        kind: Option<Kind>,
    ) -> Result<tch::Tensor> {
        let from = self.stored.dtype.carrier().expect("the dtype has a conversion");
        let (file, width) = (files.medium(self.stored)?, from.elt_size_in_bytes());
        let read = |range: Range<usize>, to| {
            let offset = self.stored.offset + (range.start * width) as u64;
            transfer::read(Source::File { file: &file, offset }, &[range.len() as i64], from, to)
        };
        let Some(view) = &self.stored.view else { return read(range, kind.unwrap_or(from)) };
        let sizes = Vec::from_iter(self.stored.shape.iter().copied().map(saturate));
        let mut values =
            read(0..self.stored.bytes / width, from)?.f_as_strided(sizes, &view.strides, 0)?;
        if view.conjugate {
            values = values.f_conj_physical()?;
        }
        if view.negative {
            values = values.f_neg()?;
        }
        let all = values.f_to_kind(kind.unwrap_or(from))?.f_contiguous()?.f_view(-1)?;
        Ok(all.f_narrow(0, range.start as i64, range.len() as i64)?)
    }

    /// Some of the elements, in the model's dtype.
    fn values(&self, files: &Files<'_>, range: Range<usize>) -> Result<tch::Tensor> {
        if self.conversion != Conversion::Integer {
            return self.stored(files, range, Some(self.to));
        }
        if range.is_empty() {
            return Ok(tch::Tensor::f_empty([0], (self.to, tch::Device::Cpu))?);
        }
        convert::to_integers(&self.stored(files, range, None)?, self.stored.dtype, self.to)?
            .map_err(|value| refused(self.cannot_hold(&value)))
    }

    fn cannot_hold(&self, value: &str) -> String {
        let (to, from) = (dtype::name(self.to), self.stored.dtype);
        format!(
            "dtype {to} in the model, {from} in the file, whose value {value} does not fit {to}"
        )
    }

    /// Why the model's dtype cannot take the file's values, if it cannot.
    pub fn fault(&self, files: &Files<'_>) -> Result<Option<String>> {
        if let Conversion::Cast(from) = self.conversion
            && from != Kind::Bool
            && !transfer::can_overflow(from, self.to)
        {
            return Ok(None);
        }
        for range in self.pieces() {
            let piece = self.stored(files, range, None)?;
            let fault = match self.conversion {
                Conversion::Cast(Kind::Bool) => {
                    let largest = piece.f_view_dtype(Kind::Uint8)?.f_max()?.f_int64_value(&[])?;
                    (largest > 1).then(|| "the file has a bool that is neither 0 nor 1".into())
                }
                Conversion::Cast(_) => transfer::overflowing(&piece, self.to)?.map(|value| {
                    let fault = self.cannot_hold(&format!("{value:?}"));
                    format!("{fault} and would overflow to infinity: give it a wider dtype")
                }),
                Conversion::Integer => {
                    let converted = convert::to_integers(&piece, self.stored.dtype, self.to)?;
                    converted.err().map(|value| self.cannot_hold(&value))
                }
            };
            if fault.is_some() {
                return Ok(fault);
            }
        }
        Ok(None)
    }

    /// Whether its elements pass through memory of their own.
    fn is_staged(&self) -> bool {
        self.conversion == Conversion::Integer || self.stored.view.is_some()
    }

    /// The elements in their file if `in_file` allows that and a cast converts them, else in memory.
    fn data<'f>(&self, files: &Files<'f>, in_file: bool) -> Result<Data<'f>> {
        match self.conversion {
            Conversion::Cast(from) if in_file && !self.is_staged() => {
                Ok(Data::File(files.medium(self.stored)?, self.stored.offset, from))
            }
            _ => self.values(files, 0..self.elements()).map(Data::Memory),
        }
    }

    fn overwrite<'d>(&'d self, data: &'d Data<'_>) -> Result<Overwrite<'d>> {
        let (source, kind) = match data {
            Data::File(file, offset, kind) => (Source::File { file, offset: *offset }, *kind),
            Data::Memory(values) => (Source::Memory(inspect(values)?.bytes()?), self.to),
        };
        Ok(Overwrite { tensor: &self.row.tensor, source, kind })
    }
}

fn overwrites<'d>(reads: &'d [Read<'_>], data: &'d [Data<'_>]) -> Result<Vec<Overwrite<'d>>> {
    reads.iter().zip(data).map(|(read, data)| read.overwrite(data)).collect()
}

/// Whether two reads into one tensor would write the same bits.
pub(super) fn same_values(files: &Files<'_>, a: &Read<'_>, b: &Read<'_>) -> Result<bool> {
    if a.stored.is_same(b.stored) {
        return Ok(true);
    }
    for range in if b.stored.view.is_some() { b } else { a }.pieces() {
        let (a, b) = (a.values(files, range.clone())?, b.values(files, range)?);
        if !transfer::same_bits(&a, &b)? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The pairs of reads into overlapping views that disagree on an element.
pub(super) fn contradictions(files: &Files<'_>, reads: &[Read<'_>]) -> Result<Vec<(usize, usize)>> {
    // These are all needed at once, and may be in more shards than a process can open.
    let data = reads.iter().map(|read| read.data(files, files.shard(read.stored).stays_open()));
    transfer::contradictions(&overwrites(reads, &data.collect::<Result<Vec<_>>>()?)?)
}

/// Writes the model. `progress` gets the bytes done and the total.
pub(super) fn write_model(
    files: &Files<'_>,
    mut reads: Vec<Read<'_>>,
    mut progress: Option<&mut (dyn FnMut(u64, u64) + '_)>,
) -> Result<()> {
    // The order of the file, in which a disk reads fastest.
    reads.sort_unstable_by_key(|read| std::ptr::from_ref(read.stored));
    let batch_bytes = if progress.is_some() { BATCH } else { usize::MAX };
    let total: usize = reads.iter().map(|read| read.stored.bytes).sum();
    let mut report = |done: usize| progress.iter_mut().for_each(|f| f(done as u64, total as u64));
    report(0);
    files.check_unchanged()?;

    let mut write = || {
        let (mut first, mut reported, mut done, mut converted) = (0, 0, 0, 0);
        for (index, read) in reads.iter().enumerate() {
            done += read.stored.bytes;
            converted += usize::from(read.is_staged()) * read.stored.bytes;
            let ends_shard =
                reads.get(index + 1).is_none_or(|next| next.stored.shard != read.stored.shard);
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
    let shard = files.shard(reads[0].stored);
    // While this is open, every read shares it.
    let _open = shard.open()?;
    let data = reads.iter().map(|read| read.data(files, true)).collect::<Result<Vec<_>>>()?;
    transfer::overwrite(&overwrites(reads, &data)?)?;
    shard.check_unchanged()
}
