//! Shows a load's files to the values that take their tensors from it, such as an optimizer.

use std::cell::{Cell, OnceCell};
use std::{borrow::Cow, io::Read};

use rustc_hash::FxHashMap;

use super::files::Files;
use super::keys::KeyMapper;
use super::plan::LoadOptions;
use super::stored::StoredTensor;
use crate::error::{Error, Result};
use crate::tree::{Content, FileContents, Path};

pub(super) struct OpenFiles<'a> {
    files: &'a Files<'a>,
    options: &'a LoadOptions,
    /// The tensor for each path, or `None` if its key is ignored.
    by_path: OnceCell<FxHashMap<Cow<'a, str>, Option<&'a StoredTensor>>>,
    /// For each pattern given to `keep`, whether it has covered a path that was asked for.
    kept: Vec<Cell<bool>>,
}

impl<'a> OpenFiles<'a> {
    pub fn new(files: &'a Files<'a>, options: &'a LoadOptions) -> Self {
        let kept = vec![Cell::new(false); options.kept.len()];
        Self { files, options, by_path: OnceCell::new(), kept }
    }

    /// For each pattern given to `keep`, whether it has kept a tensor from being made.
    pub fn into_kept(self) -> Vec<bool> {
        self.kept.into_iter().map(Cell::into_inner).collect()
    }

    /// The tensor that is loaded to `path`, or why there is none.
    fn find(&self, path: &Path<'_>) -> Result<&'a StoredTensor, Content> {
        let path = path.to_string();
        let patterns = self.options.kept.iter().zip(&self.kept);
        let covering = patterns.filter(|(pattern, _)| pattern.covers(&path));
        if covering.inspect(|(_, kept)| kept.set(true)).count() > 0 {
            return Err(Content::Kept);
        }
        let by_path = self.by_path.get_or_init(|| {
            let (mut mapper, mut all) = (KeyMapper::new(&self.options.rules), FxHashMap::default());
            for stored in &self.files.listing.tensors {
                let (path, ignored) = mapper.translate(&stored.key);
                let present: &mut Option<_> = all.entry(path).or_default();
                *present = present.or((!ignored).then_some(stored));
            }
            all
        });
        by_path.get(path.as_str()).ok_or(Content::Absent)?.ok_or(Content::Kept)
    }
}

impl FileContents for OpenFiles<'_> {
    fn content(&self, path: &Path<'_>) -> Content {
        match self.find(path) {
            Ok(stored) => stored.dtype.natural().map_or(Content::Absent, Content::Stored),
            Err(none) => none,
        }
    }

    fn bytes(&self, path: &Path<'_>) -> Result<Option<Vec<u8>>> {
        let Ok(stored) = self.find(path) else { return Ok(None) };
        let (file, mut bytes) = (self.files.medium(stored)?, vec![0; stored.bytes]);
        file.reader(stored.offset, u64::MAX).read_exact(&mut bytes).map_err(Error::io)?;
        Ok(Some(bytes))
    }
}
