//! Replaces the checkpoint in a folder by shards and an index, so that a kill leaves the old or the new.
//!
//! The new shards get names that are free. Replacing the index switches to them, and only then are the
//! old ones removed. If the old checkpoint is a whole file, which readers prefer, removing it switches.
//! A folder that is new gets its name last.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::atomic;
use crate::error::{Error, ErrorKind, Result};
use crate::tree::stored::{decode, encode};

pub(super) const WHOLE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

/// The entry of an index's metadata that describes the whole file that it is about to replace.
pub(super) const REPLACES: &str = "replaces";

/// What tells the file at `path` from a later one there.
pub(super) fn stamp(path: &Path) -> Option<Value> {
    let file = fs::metadata(path).ok()?;
    let modified = file.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok()?;
    Some(format!("{} bytes at {modified:?}", file.len()).into())
}

/// The processes that write one folder. All make the same calls, and the first keeps the index.
pub(crate) trait Writers {
    fn own_number(&self) -> usize;

    fn are_several(&self) -> bool;

    /// Fails for all if any has an error.
    fn together(&self, outcome: Result<()>) -> Result<()>;

    /// Each one's `bytes`.
    fn gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;
}

pub(crate) struct Alone;

impl Writers for Alone {
    fn own_number(&self) -> usize {
        0
    }

    fn are_several(&self) -> bool {
        false
    }

    fn together(&self, outcome: Result<()>) -> Result<()> {
        outcome
    }

    fn gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![bytes.into()])
    }
}

/// What a shard holds.
#[derive(Serialize, Deserialize)]
pub(super) struct Listed {
    pub keys: Vec<String>,
    pub bytes: u64,
}

/// `own` lists this process's shards, and `write` writes the one with a number to a path.
pub(super) fn replace(
    folder: &Path,
    mut own: Vec<Listed>,
    writers: &dyn Writers,
    mut write: impl FnMut(usize, &Path) -> Result<()>,
) -> Result<()> {
    let leads = writers.own_number() == 0;
    own.retain(|shard| leads || !shard.keys.is_empty());
    let all = writers.gather(&encode(&own)?)?;
    let all = all.iter().map(|bytes| decode(bytes)).collect::<Result<Vec<Vec<Listed>>>>()?;
    let first: usize = all[..writers.own_number()].iter().map(Vec::len).sum();
    let all = Vec::from_iter(all.into_iter().flatten());

    let begun = leads.then(|| Replacement::begin(folder, all.len())).transpose();
    writers.together(begun.as_ref().map(drop).map_err(Error::clone))?;
    let begun = begun?;
    let choice = begun.as_ref().map(|begun| (begun.is_new, begun.generation));
    let (is_new, generation) = decode(&writers.gather(&encode(&choice.unwrap_or_default())?)?[0])?;
    let (place, names) = (place_for(folder, is_new), names(all.len(), generation));

    let written = (0..own.len()).try_for_each(|shard| {
        expect_shared(&place)?;
        write(shard, &place.join(&names[first + shard]))
    });
    let written = writers.together(written);
    let written = written.and_then(|()| {
        names.iter().filter(|_| leads).try_for_each(|name| expect_shared(&place.join(name)))
    });
    if leads && written.is_err() {
        names.iter().for_each(|name| drop(fs::remove_file(place.join(name))));
        is_new.then(|| fs::remove_dir(&place));
    }
    let committed =
        written.and_then(|()| begun.map_or(Ok(()), |begun| begun.commit(folder, &names, &all)));
    writers.together(committed)
}

/// Fails if what another writer has made at `path` is not there for this one.
fn expect_shared(path: &Path) -> Result<()> {
    let message =
        "not all ranks see the folder: put it on a file system that they share, or name one file";
    if path.exists() { Ok(()) } else { Err(Error::new(ErrorKind::Io, message)) }
}

/// Where the files for `folder` are written.
fn place_for(folder: &Path, is_new: bool) -> PathBuf {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let hidden = format!(".{}.partial", &name[..name.floor_char_boundary(200)]);
    if is_new { folder.with_file_name(hidden) } else { folder.into() }
}

/// The first writer's hold on the folder.
struct Replacement {
    directory: File,
    is_new: bool,
    generation: usize,
}

impl Replacement {
    fn begin(folder: &Path, count: usize) -> Result<Self> {
        let is_new = fs::symlink_metadata(folder).is_err();
        let place = place_for(folder, is_new);
        match fs::create_dir(&place) {
            Err(error) if !place.is_dir() => {
                return Err(Error::io(error).within("shards need a folder"));
            }
            _ => {}
        }
        let directory = File::open(&place).map_err(Error::io)?;
        // Two saves would remove each other's shards. Not every file system has locks.
        let _ = directory.lock();
        if is_new && !place.is_dir() {
            return Self::begin(folder, count);
        }
        is_new.then(|| remove_shards(&place, &[]));
        let is_free = |name: &String| fs::symlink_metadata(place.join(name)).is_err();
        let generation = (0..).find(|&generation| names(count, generation).iter().all(is_free));
        Ok(Self { directory, is_new, generation: generation.expect("a folder is finite") })
    }

    fn commit(self, folder: &Path, names: &[String], shards: &[Listed]) -> Result<()> {
        let place = place_for(folder, self.is_new);
        let map = names
            .iter()
            .zip(shards)
            .flat_map(|(name, shard)| shard.keys.iter().map(move |key| (key, name)));
        let total_size: u64 = shards.iter().map(|shard| shard.bytes).sum();
        let mut index = json!({ "metadata": { "total_size": total_size }, "weight_map": BTreeMap::from_iter(map) });
        let whole = stamp(&place.join(WHOLE));
        whole.iter().for_each(|stamp| index["metadata"][REPLACES] = stamp.clone());
        atomic::replace(&place.join(INDEX), |out| {
            out.write_slice(format!("{index:#}\n").as_bytes())
        })?;
        if whole.is_some() {
            fs::remove_file(place.join(WHOLE)).map_err(Error::io)?;
            let _ = self.directory.sync_all();
        }
        remove_shards(&place, names);
        if self.is_new {
            fs::rename(&place, folder).map_err(Error::io)?;
            let _ = File::open(folder.join("..")).and_then(|parent| parent.sync_all());
        }
        Ok(())
    }
}

fn remove_shards(folder: &Path, kept: &[String]) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if is_shard(&name) && !kept.contains(&name) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// transformers' names, with a further number after the first `generation`.
fn names(count: usize, generation: usize) -> Vec<String> {
    let mark = if generation == 0 { String::new() } else { format!(".{generation}") };
    (1..=count).map(|shard| format!("model-{shard:05}-of-{count:05}{mark}.safetensors")).collect()
}

/// Whether `name` is one of [`names`], or that of the temporary file of a killed save to one.
fn is_shard(name: &str) -> bool {
    let name = atomic::target_of(name).unwrap_or(name);
    let numbers = name.strip_prefix("model-").and_then(|name| name.strip_suffix(".safetensors"));
    let is_number = |text: &str| text.parse::<u64>().is_ok();
    numbers.and_then(|numbers| numbers.split_once("-of-")).is_some_and(|(shard, rest)| {
        shard.len() >= 5 && is_number(shard) && rest.splitn(2, '.').all(is_number)
    })
}
