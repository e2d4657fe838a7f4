//! Saves a model.

use std::{cmp::Reverse, path::Path};

use safetensors::tensor::{Dtype, TensorInfo};
use tch::Kind;

use super::header::{FORMAT, Header, METADATA, dtype_of};
use super::output::Output;
use super::sharded::{Alone, Listed, Writers};
use super::{ModelTensor, SaveOptions, atomic, cannot, fields, room, sharded, targets};
use crate::deferred;
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::hollow::{self, Elsewhere};
use crate::sys::inspect::inspect;
use crate::transfer::{Copying, host_values, overflowing};
use crate::tree::{TensorEntry, Tree};

/// The most bytes that are copied at a time, of tensors that are on a GPU or not in row-major order.
const PIECE: usize = 16 << 20;

pub(crate) fn save(model: &(impl Tree + ?Sized), path: &Path, options: &SaveOptions) -> Result<()> {
    let folder = options.max_shard_size.map(|limit| (limit, &Alone as _));
    save_rows(fields::rows_to_save(model)?, path, options, folder)
}

/// Writes one file, or with others a `folder` of files up to a size. Each of those writes the rows that it has.
pub(crate) fn save_rows(
    mut rows: Vec<TensorEntry>,
    path: &Path,
    options: &SaveOptions,
    folder: Option<(u64, &dyn Writers)>,
) -> Result<()> {
    let writers = folder.map_or(&Alone as _, |(_, writers)| writers);
    let targets = select(&mut rows, path, options, writers.are_several())
        .and_then(|()| Ok(targets(&rows)?.0));
    let entries = targets.as_deref().map_err(Error::clone).and_then(|all| entries(all, options));
    writers.together(entries.as_ref().map(drop).map_err(Error::clone))?;
    let entries = entries?;
    let saved = match folder {
        None => write_file(&entries, path, options),
        Some((limit, writers)) => {
            let shards = cut(&entries, limit, options);
            let list = |shard: &&[Entry<'_>]| Listed {
                keys: shard.iter().map(|entry| entry.key().into()).collect(),
                bytes: shard.iter().map(|entry| entry.bytes() as u64).sum(),
            };
            sharded::replace(path, shards.iter().map(list).collect(), writers, |shard, path| {
                write_file(shards[shard], path, options)
            })
        }
    };
    saved.map_err(|error| cannot("save", path, error))
}

/// Leaves the `rows` that this process is to write, under their keys. If it `has_others`, they write theirs.
fn select(
    rows: &mut Vec<TensorEntry>,
    path: &Path,
    options: &SaveOptions,
    has_others: bool,
) -> Result<()> {
    let converts = options.dtype.is_some();
    room::require(working_memory(rows, converts)?).map_err(|error| cannot("save", path, error))?;
    for origin in rows.iter().filter_map(|row| row.meta().ok()?.origin()) {
        origin.file().map_or(Ok(()), |file| file.outlast_save(path))?;
    }
    options.select(rows)?;
    rows.iter().for_each(|row| deferred::before_use(&row.tensor));
    rows.retain(|row| !(has_others && row.is_elsewhere()));
    let absent = rows.iter().find(|row| row.is_elsewhere());
    absent.map_or(Ok(()), |row| Err(Elsewhere::RANK.refusal().at(&row.path)))
}

/// A tensor to write.
struct Entry<'m> {
    target: &'m ModelTensor<'m>,
    /// The further names of its tie.
    aliases: Vec<&'m str>,
    kind: Kind,
    dtype: Dtype,
}

impl<'m> Entry<'m> {
    fn key(&self) -> &'m str {
        &self.target.row.path
    }

    fn bytes(&self) -> usize {
        self.target.meta.elements as usize * self.kind.elt_size_in_bytes()
    }
}

/// Runs of `entries` whose files have at most `limit` bytes, or one tensor. There is at least one.
fn cut<'e, 'm>(
    entries: &'e [Entry<'m>],
    limit: u64,
    options: &SaveOptions,
) -> Vec<&'e [Entry<'m>]> {
    // Bounds on what the header takes.
    let quoted = |text: &str| serde_json::Value::from(text).to_string().len() + 1;
    let metadata = options.metadata.iter().map(|(key, value)| quoted(key) + quoted(value));
    let fixed = 56 + metadata.sum::<usize>();
    let size = |entry: &Entry<'_>| {
        let names = entry.aliases.iter().map(|alias| quoted(alias) + quoted(entry.key()));
        let digits = |number: u64| number.max(1).ilog10() as usize + 2;
        let shape = entry.target.meta.sizes().iter().map(|&size| digits(size as u64));
        entry.bytes()
            + quoted(entry.key())
            + 56
            + 2 * digits(limit)
            + names.chain(shape).sum::<usize>()
    };
    let (mut shards, mut start, mut total) = (Vec::new(), 0, fixed);
    for (index, entry) in entries.iter().enumerate() {
        if index > start && (total + size(entry)) as u64 > limit {
            shards.push(&entries[start..index]);
            (start, total) = (index, fixed);
        }
        total += size(entry);
    }
    shards.push(&entries[start..]);
    shards
}

fn write_file(entries: &[Entry<'_>], path: &Path, options: &SaveOptions) -> Result<()> {
    let mut header = Header { metadata: options.metadata.clone(), tensors: Vec::new() };
    header.metadata.insert(FORMAT.0.into(), FORMAT.1.into());
    // The widest come first, so that every tensor is aligned.
    let (mut entries, mut end) = (Vec::from_iter(entries), 0);
    entries.sort_by_key(|entry| Reverse(entry.kind.elt_size_in_bytes()));
    for entry in &entries {
        let shape = entry.target.meta.sizes().iter().map(|&size| size as usize).collect();
        let info =
            TensorInfo { dtype: entry.dtype, shape, data_offsets: (end, end + entry.bytes()) };
        header.tensors.push((entry.key().into(), info));
        header
            .metadata
            .extend(entry.aliases.iter().map(|&alias| (alias.into(), entry.key().into())));
        end += entry.bytes();
    }
    atomic::replace(path, |out| {
        out.write_slice(&header.to_bytes()?)?;
        let mut elements =
            Elements { out, waiting: Vec::new(), kinds: Vec::new(), waiting_bytes: 0 };
        entries.iter().try_for_each(|entry| elements.add(&entry.target.row.tensor, entry.kind))?;
        elements.flush()
    })
}

/// An upper bound on what a save allocates in ways that cannot fail gracefully.
fn working_memory(rows: &[TensorEntry], converts: bool) -> Result<usize> {
    // The write buffer, and the stacks of the threads that sync and close files.
    let mut bytes = 6 << 20;
    let mut copies = converts;
    for row in rows {
        // Its `ModelTensor`, and its entry in the header.
        bytes += 1024 + 16 * row.path.len();
        copies |= !(row.device.is_cpu() && row.meta()?.contiguous);
    }
    // A copy may be the first work for libtorch's threads, each of which then gets a stack.
    let stacks = if copies { tch::get_num_threads().max(1) as usize * (8 << 20) } else { 0 };
    Ok(bytes + stacks)
}

/// One for each tie, in the order of the fields.
fn entries<'m>(targets: &'m [ModelTensor<'m>], options: &SaveOptions) -> Result<Vec<Entry<'m>>> {
    let mut keys = targets.iter().map(|target| &*target.row.path).chain([FORMAT.0]);
    if let Some(key) = keys.find(|&key| options.metadata.contains_key(key)) {
        let message = "the metadata cannot have this key, which is the format's or a tensor's";
        return Err(Error::new(ErrorKind::Invalid, message).at(key));
    }
    let floats = options.dtype;
    // A tie's data is under its first path, and its other paths are keys of the metadata. One of
    // those keys is taken, so a tie with that path has its data there.
    let displaced = targets.iter().position(|target| target.row.path == FORMAT.0);
    let holder = |target: &ModelTensor<'_>| {
        displaced.filter(|&other| targets[other].first == target.first).unwrap_or(target.first)
    };
    let mut entries = Vec::with_capacity(targets.len());
    for target in targets {
        let TensorEntry { path, tensor, exact, .. } = target.row;
        let kind = floats.filter(|_| dtype::is_float(target.kind) && !exact).unwrap_or(target.kind);
        let refuse = |kind, message: String| Err(Error::new(kind, message).at(path));
        let Some(dtype) = dtype_of(kind) else {
            return refuse(
                ErrorKind::DType,
                format!("safetensors has no dtype {}", dtype::name(kind)),
            );
        };
        if path == METADATA {
            return refuse(
                ErrorKind::Invalid,
                "safetensors reserves this key: rename the field".into(),
            );
        }
        if let Some(value) = overflowing(tensor, kind)? {
            let message =
                format!("it holds {value:e}, which is too large for {}", dtype::name(kind));
            return refuse(ErrorKind::DType, message);
        }
        entries.push(Entry { target, aliases: Vec::new(), kind, dtype });
    }
    for (_, target) in targets.iter().enumerate().filter(|&(index, target)| holder(target) != index)
    {
        entries[holder(target)].aliases.push(&target.row.path);
    }
    let holders =
        entries.into_iter().enumerate().filter(|(index, entry)| holder(entry.target) == *index);
    Ok(holders.map(|(_, entry)| entry).collect())
}

/// Writes tensors' elements in row-major order. Small tensors leave a GPU together.
struct Elements<'w, 'f> {
    out: &'w mut Output<'f>,
    waiting: Vec<tch::Tensor>,
    /// The dtype that each of those is written in.
    kinds: Vec<Kind>,
    waiting_bytes: usize,
}

impl Elements<'_, '_> {
    fn add(&mut self, tensor: &tch::Tensor, kind: Kind) -> Result<()> {
        let meta = inspect(tensor)?;
        if meta.hollow {
            return self.add(&hollow::readable(tensor)?, kind);
        }
        let bytes = meta.elements as usize * meta.kind()?.elt_size_in_bytes();
        if self.waiting_bytes + bytes > PIECE {
            self.flush()?;
        }
        if self.waiting.is_empty()
            && meta.contiguous
            && meta.device()?.is_cpu()
            && meta.kind()? == kind
        {
            return self.out.write(meta.bytes()?);
        }
        let tensor = tensor.f_detach()?;
        match meta.sizes() {
            _ if bytes <= PIECE => {
                self.waiting.push(tensor);
                self.kinds.push(kind);
                self.waiting_bytes += bytes;
                Ok(())
            }
            [1, ..] => self.add(&tensor.f_select(0, 0)?, kind),
            _ => {
                let pieces = tensor.f_chunk(bytes.div_ceil(PIECE) as i64, 0)?;
                pieces.iter().try_for_each(|piece| self.add(piece, kind))
            }
        }
    }

    fn flush(&mut self) -> Result<()> {
        self.waiting_bytes = 0;
        let pieces = host_values(&std::mem::take(&mut self.waiting), Copying::IfNeeded)?;
        for (piece, kind) in pieces.iter().zip(self.kinds.drain(..)) {
            let piece = piece.f_to_kind(kind)?;
            self.out.write(inspect(&piece)?.bytes()?)?;
        }
        Ok(())
    }
}
