//! The files of a checkpoint: one, or the shards that an index lists.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;

use rustc_hash::FxHashSet;
use safetensors::tensor::TensorInfo;

use super::header::{self, Header};
use super::{io_error, prefixed, refused};
use crate::error::{Error, ErrorKind, Result};
use crate::pattern::printable;
use crate::transfer::Source;

/// Open files, and what their headers say.
#[derive(Default)]
pub(super) struct Files {
    shards: Vec<Shard>,
    /// In the order of the shards and their data.
    pub tensors: Vec<Stored>,
    pub metadata: BTreeMap<String, String>,
}

struct Shard {
    file: File,
    data_start: u64,
    stamp: Stamp,
}

/// A file's length and time of change.
type Stamp = (u64, Option<SystemTime>);

/// A tensor in a file.
pub(super) struct Stored {
    pub key: String,
    pub info: TensorInfo,
    shard: usize,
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
            return Self::open(&path).map_err(|error| prefixed(name, error));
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
        let (file, stamp) = open_file(path)?;
        let (mut header, data_start) = Header::read(&file, stamp.0)?;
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
        self.metadata.append(&mut header.metadata);
        self.shards.push(Shard { file, data_start, stamp });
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
            let found = found.map_err(|error| prefixed(&shard, error))?;
            if let Some(stored) = found.iter().find(|stored| !listed.remove(stored.key.as_str())) {
                return disagree("holds", &stored.key, "does not put there");
            }
            if let Some(key) = listed.into_iter().min() {
                return disagree("lacks", key, "puts there");
            }
        }
        Ok(())
    }

    /// The data of `stored`, from its byte `skip` on.
    pub fn source(&self, stored: &Stored, skip: usize) -> Source<'_> {
        let Shard { file, data_start, .. } = &self.shards[stored.shard];
        Source::File { file, offset: data_start + (stored.info.data_offsets.0 + skip) as u64 }
    }

    /// Checks that no file has been written in place since its header was read.
    pub fn check_unchanged(&self) -> Result<()> {
        for shard in &self.shards {
            let now = stamp(&shard.file)?;
            if now != shard.stamp {
                let verb = if now.0 < shard.stamp.0 { "shrank" } else { "was written to" };
                return Err(Error::new(
                    ErrorKind::Io,
                    format!("the file {verb} while it was open"),
                ));
            }
        }
        Ok(())
    }
}

fn stamp(file: &File) -> Result<Stamp> {
    let metadata = file.metadata().map_err(io_error)?;
    Ok((metadata.len(), metadata.modified().ok()))
}

fn open_file(path: &Path) -> Result<(File, Stamp)> {
    // Opening a named pipe would wait for a writer.
    if !fs::metadata(path).map_err(io_error)?.is_file() {
        return Err(refused("it is not a regular file"));
    }
    let file = File::open(path).map_err(io_error)?;
    stamp(&file).map(|stamp| (file, stamp))
}

fn ends_with(path: &Path, suffix: &str) -> bool {
    path.to_string_lossy().to_ascii_lowercase().ends_with(suffix)
}

/// The checkpoint in `folder`: the one with the usual name, else the only index or the only file.
fn choose(folder: &Path) -> Result<PathBuf> {
    let listing = fs::read_dir(folder).map_err(io_error)?;
    let names = listing.map(|entry| Ok(PathBuf::from(entry.map_err(io_error)?.file_name())));
    let mut names = names.collect::<Result<Vec<_>>>()?;
    names.retain(|name| !name.to_string_lossy().starts_with('.') && !folder.join(name).is_dir());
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

/// The shard of each key.
fn read_index(path: &Path) -> Result<BTreeMap<String, String>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    let (file, (len, _)) = open_file(path)?;
    if len > header::MAX_LEN {
        let limit = header::MAX_LEN;
        return Err(refused(format!("an index of {len} bytes is too large: the limit is {limit}")));
    }
    let mut text = String::new();
    file.take(len).read_to_string(&mut text).map_err(io_error)?;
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
