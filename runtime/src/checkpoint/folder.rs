//! Finds the checkpoint in a folder, and reads an index of shards.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use super::shard::open_file;
use super::sharded::{self, INDEX, WHOLE};
use super::{header, refused};
use crate::error::{Error, Result, printable};

pub(super) fn ends_with(path: &Path, suffix: &str) -> bool {
    path.to_string_lossy().to_ascii_lowercase().ends_with(suffix)
}

/// The checkpoint in `folder`: the one with the usual name, else the only index or the only file.
pub(super) fn choose(folder: &Path) -> Result<PathBuf> {
    let listing = fs::read_dir(folder).map_err(Error::io)?;
    let names = listing.map(|entry| Ok(PathBuf::from(entry.map_err(Error::io)?.file_name())));
    let mut names = names.collect::<Result<Vec<_>>>()?;
    names.retain(|name| !name.to_string_lossy().starts_with('.') && !folder.join(name).is_dir());
    names.retain(|name| !is_superseded(&folder.join(name)));
    names.sort_unstable();
    let is_among = |name: &Path, usual: [&str; 2]| {
        usual.iter().any(|usual| name.as_os_str().eq_ignore_ascii_case(usual))
    };
    let tests: [&dyn Fn(&Path) -> bool; 6] = [
        &|name| is_among(name, [WHOLE, INDEX]),
        &|name| ends_with(name, ".safetensors.index.json"),
        &|name| ends_with(name, ".safetensors"),
        &|name| is_among(name, ["pytorch_model.bin", "pytorch_model.bin.index.json"]),
        &|name| ends_with(name, ".bin.index.json"),
        &|name| ["model.bin", ".pt", ".pth", ".ckpt"].iter().any(|end| ends_with(name, end)),
    ];
    for test in tests {
        match names.iter().filter(|name| test(name)).collect::<Vec<_>>()[..] {
            [] => {}
            [only] => return Ok(folder.join(only)),
            [a, b, ..] => {
                let message =
                    format!("the folder holds both {a:?} and {b:?}: name the one to load");
                return Err(refused(message));
            }
        }
    }
    Err(refused(
        "the folder holds no `.safetensors` file, no file of `torch.save`, and no index of them",
    ))
}

/// Whether `path` is the index `NAME.index.json` beside a whole checkpoint `NAME`, and lists no other
/// complete one. transformers leaves such an index when it saves one file over shards. So is one whose
/// save was killed before it removed that very file.
fn is_superseded(path: &Path) -> bool {
    let whole = path.with_extension("").with_extension("");
    let is_other_shard = |name: &String| {
        let shard = inside_folder(name).map(|name| path.with_file_name(name));
        shard.is_ok_and(|shard| shard.is_file() && shard != whole)
    };
    let is_void = |index: Index| {
        !index.weight_map.values().all(is_other_shard)
            || sharded::stamp(&whole)
                .is_some_and(|stamp| index.metadata[sharded::REPLACES] == stamp)
    };
    ends_with(path, ".index.json") && whole.is_file() && read_index(path).is_ok_and(is_void)
}

#[derive(serde::Deserialize)]
pub(super) struct Index {
    /// The shard of each key.
    pub weight_map: BTreeMap<String, String>,
    #[serde(default)]
    metadata: serde_json::Value,
}

pub(super) fn read_index(path: &Path) -> Result<Index> {
    let (file, metadata) = open_file(path)?;
    let len = metadata.len();
    if len > header::MAX_LEN {
        let limit = header::MAX_LEN;
        return Err(refused(format!("an index of {len} bytes is too large: the limit is {limit}")));
    }
    let mut text = String::new();
    file.take(len).read_to_string(&mut text).map_err(Error::io)?;
    if header::is_lfs_pointer(text.as_bytes()) {
        return Err(refused(header::LFS_POINTER));
    }
    let index = serde_json::from_str::<Index>(text.trim_start_matches('\u{feff}'));
    index.map_err(|error| {
        refused(format!("it is not an index of shards: {}", printable(&error.to_string())))
    })
}

/// `name` as a path below the index's folder. It may still be a symlink to elsewhere, as every
/// file in a Hugging Face cache is.
pub(super) fn inside_folder(name: &str) -> Result<PathBuf> {
    let parts = Path::new(name).components().filter(|part| *part != Component::CurDir);
    if parts.clone().all(|part| matches!(part, Component::Normal(_))) {
        return Ok(parts.collect());
    }
    Err(refused(format!("the index points outside its folder, at {name:?}")))
}
