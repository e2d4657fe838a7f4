//! The files of a checkpoint: one, or the shards that an index lists.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashSet;
use safetensors::tensor::TensorInfo;

use super::header::{self, Header};
use super::refused;
use super::shard::{Shard, open_file};
use crate::error::{Error, Result, printable};

/// How many shards stay open. A process may have as few as 256 files open, so any others are opened
/// when they are read.
const OPEN_SHARDS: usize = 32;

/// The files, and what their headers say.
#[derive(Default)]
pub(super) struct Files {
    shards: Vec<Shard>,
    /// In the order of the shards and their data.
    pub tensors: Vec<Stored>,
    pub metadata: BTreeMap<String, String>,
}

/// A tensor in a file.
pub(super) struct Stored {
    pub key: String,
    pub info: TensorInfo,
    /// Which of the files it is in.
    pub shard: usize,
}

impl Stored {
    pub fn bytes(&self) -> usize {
        self.info.data_offsets.1 - self.info.data_offsets.0
    }
}

impl Files {
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            let path = choose(path)?;
            let name = path.file_name().unwrap_or_default().display();
            return Self::open(&path).map_err(|error| error.within(name));
        }
        let mut files = Self::default();
        if ends_with(path, ".json") {
            files.add_index(path)?;
        } else {
            files.add_shard(path)?;
        }
        Ok(files)
    }

    /// Returns the shard's tensors.
    fn add_shard(&mut self, path: &Path) -> Result<&[Stored]> {
        let (file, metadata) = open_file(path)?;
        let (mut header, data_start) = Header::read(&file, metadata.len())?;
        let mut keys =
            FxHashSet::with_capacity_and_hasher(header.tensors.len(), Default::default());
        if let Some((key, _)) = header.tensors.iter().find(|(key, _)| !keys.insert(key)) {
            return Err(refused(format!("its header lists `{}` twice", printable(key))));
        }
        let (shard, known) = (self.shards.len(), self.tensors.len());
        self.tensors.extend(header.tensors.into_iter().map(|(key, info)| Stored {
            key,
            info,
            shard,
        }));
        // This entry names no tie, even if some tensor's key is `pt`.
        header.metadata.retain(|key, value| (key.as_str(), value.as_str()) != header::FORMAT);
        self.metadata.append(&mut header.metadata);
        self.shards.push(Shard::new(
            path,
            metadata,
            data_start,
            (shard < OPEN_SHARDS).then_some(file),
        )?);
        Ok(&self.tensors[known..])
    }

    fn add_index(&mut self, path: &Path) -> Result<()> {
        let index = read_index(path)?;
        let mut shards = BTreeMap::<PathBuf, FxHashSet<&str>>::new();
        for (key, name) in &index {
            shards.entry(inside_folder(name)?).or_default().insert(key);
        }
        for (name, mut listed) in shards {
            let shard = format!("shard {}", printable(&name.to_string_lossy()));
            let disagree = |verb, key, rest| {
                Err(refused(format!("{shard} {verb} `{}`, which the index {rest}", printable(key))))
            };
            let found = self.add_shard(&path.with_file_name(&name));
            let found = found.map_err(|error| error.within(&shard))?;
            if let Some(stored) = found.iter().find(|stored| !listed.remove(stored.key.as_str())) {
                return disagree("holds", &stored.key, "does not put there");
            }
            if let Some(key) = listed.into_iter().min() {
                return disagree("lacks", key, "puts there");
            }
        }
        Ok(())
    }

    pub fn shard(&self, stored: &Stored) -> &Shard {
        &self.shards[stored.shard]
    }

    /// The file of `stored`, and where its data starts there.
    pub fn locate(&self, stored: &Stored) -> Result<(Arc<File>, u64)> {
        let shard = self.shard(stored);
        Ok((shard.file()?, shard.data_start + stored.info.data_offsets.0 as u64))
    }

    /// Checks that no file has been written since its header was read.
    pub fn check_unchanged(&self) -> Result<()> {
        self.shards.iter().try_for_each(Shard::check_unchanged)
    }
}

fn ends_with(path: &Path, suffix: &str) -> bool {
    path.to_string_lossy().to_ascii_lowercase().ends_with(suffix)
}

/// The checkpoint in `folder`: the one with the usual name, else the only index or the only file.
fn choose(folder: &Path) -> Result<PathBuf> {
    let listing = fs::read_dir(folder).map_err(Error::io)?;
    let names = listing.map(|entry| Ok(PathBuf::from(entry.map_err(Error::io)?.file_name())));
    let mut names = names.collect::<Result<Vec<_>>>()?;
    names.retain(|name| !name.to_string_lossy().starts_with('.') && !folder.join(name).is_dir());
    names.retain(|name| !is_superseded(&folder.join(name)));
    names.sort_unstable();
    let usual = ["model.safetensors", "model.safetensors.index.json"];
    let tests: [&dyn Fn(&Path) -> bool; 4] = [
        &|name| usual.iter().any(|usual| name.as_os_str().eq_ignore_ascii_case(usual)),
        &|name| ends_with(name, ".safetensors.index.json"),
        &|name| ends_with(name, ".safetensors"),
        // Opening one of these tells the user how to convert it.
        &|name| ends_with(name, "pytorch_model.bin"),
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
    Err(refused("the folder holds no `.safetensors` file and no index of them"))
}

/// Whether `path` is the index `NAME.index.json` beside a whole checkpoint `NAME`, and lists no other
/// complete one. transformers leaves such an index when it saves one file over shards.
fn is_superseded(path: &Path) -> bool {
    let whole = path.with_extension("").with_extension("");
    let is_other_shard = |name: &String| {
        let shard = inside_folder(name).map(|name| path.with_file_name(name));
        shard.is_ok_and(|shard| shard.is_file() && shard != whole)
    };
    ends_with(path, ".safetensors.index.json")
        && whole.is_file()
        && read_index(path).is_ok_and(|index| !index.values().all(is_other_shard))
}

/// The shard of each key.
fn read_index(path: &Path) -> Result<BTreeMap<String, String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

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
    index.map(|index| index.weight_map).map_err(|error| {
        refused(format!("it is not an index of shards: {}", printable(&error.to_string())))
    })
}

/// `name` as a path below the index's folder. It may still be a symlink to elsewhere, as every
/// file in a Hugging Face cache is.
fn inside_folder(name: &str) -> Result<PathBuf> {
    let parts = Path::new(name).components().filter(|part| *part != Component::CurDir);
    if parts.clone().all(|part| matches!(part, Component::Normal(_))) {
        return Ok(parts.collect());
    }
    Err(refused(format!("the index points outside its folder, at {name:?}")))
}
