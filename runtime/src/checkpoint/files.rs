//! The files of a checkpoint: one, or the shards that an index lists.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::Metadata;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::folder::{choose, ends_with, inside_folder, read_index};
use super::header::{self, Header};
use super::shard::{Shard, open_file};
use super::stored::{Listing, StoredTensor};
use super::{refused, torch};
use crate::error::{Error, Result, printable};
use crate::sys::medium::Medium;

/// How many shards stay open. A process may have as few as 256 files open, so any others are opened
/// when they are read.
const OPEN_SHARDS: usize = 32;

/// The files, and what their headers say.
#[derive(Default)]
pub(super) struct Files<'a> {
    shards: Vec<Shard<'a>>,
    pub listing: Listing,
}

impl<'a> Files<'a> {
    pub fn in_memory(bytes: Cow<'a, [u8]>) -> Result<Self> {
        let (mut files, len) = (Self::default(), bytes.len() as u64);
        files.add(Medium::Memory(bytes), len, None)?;
        Ok(files)
    }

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

    /// Returns the position of the shard's first tensor.
    fn add_shard(&mut self, path: &Path) -> Result<usize> {
        let (file, metadata) = open_file(path)?;
        self.add(Medium::File(file), metadata.len(), Some((path, metadata)))
    }

    fn add(
        &mut self,
        medium: Medium<'a>,
        len: u64,
        origin: Option<(&Path, Metadata)>,
    ) -> Result<usize> {
        let mut start = Vec::new();
        medium.reader(0, len.min(64)).read_to_end(&mut start).map_err(Error::io)?;
        let of_torch = (!header::may_start(&start)).then(|| torch::read(&medium, &start, len));
        let new = of_torch.flatten().unwrap_or_else(|| Header::read(&medium, &start, len))?;
        let mut keys = FxHashSet::with_capacity_and_hasher(new.tensors.len(), Default::default());
        if let Some(StoredTensor { key, .. }) =
            new.tensors.iter().find(|one| !keys.insert(&one.key))
        {
            return Err(refused(format!("its header lists `{}` twice", printable(key))));
        }
        let (shard, all) = (self.shards.len(), &mut self.listing);
        let known = all.tensors.len();
        all.tensors.extend(new.tensors.into_iter().map(|stored| StoredTensor { shard, ..stored }));
        all.metadata.extend(new.metadata);
        all.aliases.extend(new.aliases);
        all.passed_over.extend(new.passed_over);
        self.shards.push(Shard::new(origin, (shard < OPEN_SHARDS).then_some(medium))?);
        Ok(known)
    }

    fn add_index(&mut self, path: &Path) -> Result<()> {
        let index = read_index(path)?.weight_map;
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
            let found = &self.listing.tensors[found.map_err(|error| error.within(&shard))?..];
            if let Some(stored) = found.iter().find(|stored| !listed.remove(stored.key.as_str())) {
                return disagree("holds", &stored.key, "does not put there");
            }
            listed.retain(|key| !self.listing.passed_over.contains_key(*key));
            if let Some(key) = listed.into_iter().min() {
                return disagree("lacks", key, "puts there");
            }
        }
        Ok(())
    }

    pub fn shard(&self, stored: &StoredTensor) -> &Shard<'a> {
        &self.shards[stored.shard]
    }

    /// The file of `stored`.
    pub fn medium(&self, stored: &StoredTensor) -> Result<Arc<Medium<'a>>> {
        self.shard(stored).open()
    }

    /// Checks that no file has been written since its header was read.
    pub fn check_unchanged(&self) -> Result<()> {
        self.shards.iter().try_for_each(Shard::check_unchanged)
    }
}
