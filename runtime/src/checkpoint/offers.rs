//! Shows a load's files to the values that take their tensors from it, such as an optimizer.

use std::cell::{Cell, OnceCell};
use std::{borrow::Cow, os::unix::fs::FileExt};

use rustc_hash::FxHashMap;

use super::files::{Files, Stored};
use super::keys::Translator;
use super::plan::Terms;
use super::{convert, io_error};
use crate::error::Result;
use crate::tree::{Offer, Offers, Path};

pub(super) struct FileOffers<'a> {
    files: &'a Files,
    terms: &'a Terms,
    /// The tensor for each path, or `None` if its key is ignored.
    by_path: OnceCell<FxHashMap<Cow<'a, str>, Option<&'a Stored>>>,
    /// For each pattern given to `keep`, whether it has covered a path that was asked for.
    kept: Vec<Cell<bool>>,
}

impl<'a> FileOffers<'a> {
    pub fn new(files: &'a Files, terms: &'a Terms) -> Self {
        let kept = vec![Cell::new(false); terms.kept.len()];
        Self { files, terms, by_path: OnceCell::new(), kept }
    }

    /// For each pattern given to `keep`, whether it has kept a tensor from being made.
    pub fn into_kept(self) -> Vec<bool> {
        self.kept.into_iter().map(Cell::into_inner).collect()
    }

    /// The tensor that is loaded to `path`, or why there is none.
    fn find(&self, path: &Path<'_>) -> Result<&'a Stored, Offer> {
        let path = path.to_string();
        let patterns = self.terms.kept.iter().zip(&self.kept);
        let covering = patterns.filter(|(pattern, _)| pattern.covers(&path));
        if covering.inspect(|(_, kept)| kept.set(true)).count() > 0 {
            return Err(Offer::Kept);
        }
        let by_path = self.by_path.get_or_init(|| {
            let (mut translator, mut all) =
                (Translator::new(&self.terms.rules), FxHashMap::default());
            for stored in &self.files.tensors {
                let (path, ignored) = translator.translate(&stored.key);
                let offered: &mut Option<_> = all.entry(path).or_default();
                *offered = offered.or((!ignored).then_some(stored));
            }
            all
        });
        by_path.get(path.as_str()).ok_or(Offer::Absent)?.ok_or(Offer::Kept)
    }
}

impl Offers for FileOffers<'_> {
    fn offer(&self, path: &Path<'_>) -> Offer {
        match self.find(path) {
            Ok(stored) => convert::natural(stored.info.dtype).map_or(Offer::Absent, Offer::Stored),
            Err(none) => none,
        }
    }

    fn bytes(&self, path: &Path<'_>) -> Result<Option<Vec<u8>>> {
        let Ok(stored) = self.find(path) else { return Ok(None) };
        let ((file, offset), mut bytes) = (self.files.locate(stored)?, vec![0; stored.bytes()]);
        file.read_exact_at(&mut bytes, offset).map_err(io_error)?;
        Ok(Some(bytes))
    }
}
