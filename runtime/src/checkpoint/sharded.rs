//! Replaces the checkpoint in a folder by shards and an index, so that a kill leaves the old or the new.
//!
//! The new shards get names that are free. Replacing the index switches to them, and only then are the
//! old ones removed. If the old checkpoint is a whole file, which readers prefer, removing it switches.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::Path;

use serde_json::{Value, json};

use super::atomic;
use crate::error::{Error, Result};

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

/// `keys` has each shard's, and `write` writes the shard with a number to a path.
pub(super) fn replace(
    folder: &Path,
    keys: &[Vec<&str>],
    total_size: u64,
    mut write: impl FnMut(usize, &Path) -> Result<()>,
) -> Result<()> {
    match fs::create_dir(folder) {
        Err(error) if !folder.is_dir() => {
            return Err(Error::io(error).within("shards need a folder"));
        }
        _ => {}
    }
    let directory = File::open(folder).map_err(Error::io)?;
    // Two saves would remove each other's shards. Not every file system has locks.
    let _ = directory.lock();
    let is_free = |name: &String| fs::symlink_metadata(folder.join(name)).is_err();
    let mut generations = (0..).map(|generation| names(keys.len(), generation));
    let names = generations.find(|names| names.iter().all(is_free)).expect("a folder is finite");

    let shards = names.iter().zip(keys);
    let map = shards.flat_map(|(name, keys)| keys.iter().map(move |key| (*key, name)));
    let mut index =
        json!({ "metadata": { "total_size": total_size }, "weight_map": BTreeMap::from_iter(map) });
    let whole = stamp(&folder.join(WHOLE));
    whole.iter().for_each(|stamp| index["metadata"][REPLACES] = stamp.clone());
    let written = (0..names.len()).try_for_each(|shard| write(shard, &folder.join(&names[shard])));
    if written.is_err() {
        names.iter().for_each(|name| drop(fs::remove_file(folder.join(name))));
    }
    written?;
    atomic::replace(&folder.join(INDEX), |out| out.write_slice(format!("{index:#}\n").as_bytes()))?;
    if whole.is_some() {
        fs::remove_file(folder.join(WHOLE)).map_err(Error::io)?;
        let _ = directory.sync_all();
    }
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if is_shard(&name) && !names.contains(&name) {
            let _ = fs::remove_file(entry.path());
        }
    }
    Ok(())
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
