//! Saves a value that ranks have in common, or between them.
//!
//! Each path is written by the lowest rank that has values for it. So every rank learns the others' paths,
//! and has a hollow tensor stand for each of theirs.

use std::{path::Path, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use tch::{Kind, Tensor};

use super::link::Link;
use super::{World, random};
use crate::checkpoint::{Alone, SaveOptions, Writers, row_at, rows_to_save, save_rows};
use crate::error::{Error, ErrorKind, Result};
use crate::parameters::Parameters;
use crate::sys::block::allocate;
use crate::sys::hollow::{self, Elsewhere, Origin};
use crate::sys::inspect::{inspect, kind_of, scalar_type};
use crate::transfer::{Copying, host_values};
use crate::tree::TensorEntry;
use crate::tree::stored::{decode, encode};

/// The largest file in a folder, unless the options say otherwise. It is transformers' usual size.
const SHARD_BYTES: u64 = 5_000_000_000;

pub(super) fn save(
    world: &World,
    value: &impl Parameters,
    path: &Path,
    options: &SaveOptions,
) -> Result<()> {
    world.begin("`save`", &mut [])?;
    random::with_all_ranks(world, || {
        let mut rows = world.fail_together(rows_to_save(value))?;
        let leads = world.rank() == 0;
        let ends_with = |end| path.to_string_lossy().to_ascii_lowercase().ends_with(end);
        let mut found = [
            rows.iter().any(TensorEntry::is_elsewhere),
            leads && (path.is_dir() || ends_with("/") || options.max_shard_size.is_some()),
            leads && !ends_with(".safetensors") && !path.exists(),
        ]
        .map(f64::from);
        world.add_up(&mut found)?;
        let [is_sharded, is_folder, may_be_folder] = found.map(|ranks| ranks > 0.0);
        let limit = options.max_shard_size.unwrap_or(SHARD_BYTES);
        let Some(link) = world.link.as_ref().filter(|_| is_sharded) else {
            let save = || save_rows(rows, path, options, is_folder.then_some((limit, &Alone)));
            return world.fail_together(if leads { save() } else { Ok(()) });
        };
        rows.retain(|row| row.is_saved() && !row.is_elsewhere());
        if is_folder || may_be_folder {
            let rows = with_others(world, &rows, |_| Arc::new(Elsewhere::RANK))?;
            return save_rows(rows, path, options, Some((limit, world)));
        }
        let all = with_others(world, &rows, |row| Arc::new(Requested(Arc::clone(link), row)))?;
        let saved = match world.rank() {
            0 => {
                let saved = save_rows(all, path, options, None);
                (1..world.size())
                    .try_for_each(|rank| pass(link, &Tensor::from(DONE), [0, rank], 0))?;
                saved
            }
            rank => serve(link, rank, &rows)?,
        };
        world.fail_together(saved)
    })
}

/// A row as other ranks learn it.
#[derive(Clone, Serialize, Deserialize)]
struct Listed {
    rank: usize,
    /// The position of its tensor's first row among those of the rank.
    first: usize,
    path: String,
    sizes: Vec<i64>,
    dtype: i8,
    exact: bool,
}

impl Listed {
    fn kind(&self) -> Result<Kind> {
        kind_of(self.dtype)
    }
}

/// The rows of all ranks, of which this one has `own`. Those that others write have a hollow tensor.
fn with_others(
    world: &World,
    own: &[TensorEntry],
    origin: impl Fn(Listed) -> Arc<dyn Origin>,
) -> Result<Vec<TensorEntry>> {
    let mut firsts = FxHashMap::default();
    let list = |(position, row): (usize, &TensorEntry)| {
        let (meta, path, rank) = (row.meta()?, row.path.clone(), world.rank());
        let (first, dtype) =
            (*firsts.entry(meta.id).or_insert(position), scalar_type(meta.kind()?));
        Ok(Listed { rank, first, path, sizes: meta.sizes().into(), dtype, exact: row.exact })
    };
    let listed = own.iter().enumerate().map(list).collect::<Result<Vec<_>>>();
    let listed = world.fail_together(listed.and_then(|listed| encode(&listed)))?;
    let (mut rows, mut known, mut tensors) =
        (Vec::new(), FxHashSet::default(), FxHashMap::default());
    for bytes in world.gather_bytes(&listed)? {
        let mut listed: Vec<Listed> = decode(&bytes)?;
        listed.retain(|row| !known.contains(&row.path));
        known.extend(listed.iter().map(|row| row.path.clone()));
        for listed in listed {
            let tensor: &Tensor = match tensors.entry((listed.rank, listed.first)) {
                _ if listed.rank == world.rank() => &own[listed.first].tensor,
                std::collections::hash_map::Entry::Occupied(tie) => tie.into_mut(),
                std::collections::hash_map::Entry::Vacant(new) => new.insert(hollow::sized(
                    &listed.sizes,
                    listed.kind()?,
                    origin(listed.clone()),
                )?),
            };
            let mut row = row_at(listed.path, tensor.shallow_clone())?;
            (row.exact, row.device) = (listed.exact, inspect(tensor)?.device()?);
            rows.push(row);
        }
    }
    Ok(rows)
}

impl Writers for World {
    fn own_number(&self) -> usize {
        self.rank()
    }

    fn are_several(&self) -> bool {
        self.size() > 1
    }

    fn together(&self, outcome: Result<()>) -> Result<()> {
        self.fail_together(outcome)
    }

    fn gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.gather_bytes(bytes)
    }
}

// For one file, rank 0 asks for each tensor as it comes to write it.

/// In the place of a row's position, the end of the requests.
const DONE: i64 = -1;

fn pass(link: &Link, tensor: &Tensor, ranks: [usize; 2], own: usize) -> Result<()> {
    let bytes = inspect(tensor)?.flat_bytes()?;
    link.control.pass(&bytes, ranks, own).map_err(|error| link.watch.lost(&error))
}

struct Requested(Arc<Link>, Listed);

impl Origin for Requested {
    fn values(&self) -> Result<Tensor> {
        let Self(link, row @ Listed { rank, .. }) = self;
        let (values, is_read) =
            (allocate(&row.sizes, row.kind()?, crate::Cpu.into())?, Tensor::from(false));
        pass(link, &Tensor::from(row.first as i64), [0, *rank], 0)?;
        pass(link, &is_read, [*rank, 0], 0)?;
        if !is_read.f_is_nonzero()? {
            return Err(Error::new(ErrorKind::Replica, format!("rank {rank} could not read it"))
                .at(&row.path));
        }
        pass(link, &values, [*rank, 0], 0).map(|()| values)
    }
}

/// Answers rank 0's requests. The inner error is that of a row which could not be read.
fn serve(link: &Link, rank: usize, rows: &[TensorEntry]) -> Result<Result<()>> {
    let (request, mut outcome) = (Tensor::from(DONE), Ok(()));
    loop {
        pass(link, &request, [0, rank], rank)?;
        let Some(row) = rows.get(request.f_int64_value(&[])? as usize) else { return Ok(outcome) };
        let values = host_values([&*row.tensor], Copying::IfNeeded);
        pass(link, &Tensor::from(values.is_ok()), [rank, 0], rank)?;
        match values {
            Ok(values) => pass(link, &values[0], [rank, 0], rank)?,
            Err(error) => outcome = Err(error.at(&row.path)),
        }
    }
}
