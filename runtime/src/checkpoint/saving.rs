//! `SaveOptions`: what to write, under which keys, and in how many files.

use std::collections::BTreeMap;

use tch::Kind;

use super::keys::{KeyMapper, KeyRule};
use crate::dtype::Float;
use crate::error::Result;
use crate::tree::TensorEntry;
use crate::tree::pattern::{Pattern, trim};

/// The options of [`save_with`](crate::Parameters::save_with). Prefixes and renames apply in the order of
/// their calls.
///
/// ```
/// use typetorch::{checkpoint::SaveOptions, nn::Linear, prelude::*};
///
/// let (model, folder) = ([(); 4].map(|()| Linear::<8, 8, Cpu>::new(Cpu)), tempfile::tempdir()?);
/// let options = SaveOptions::new().add_prefix("layers").dtype::<bf16>().metadata("epoch", "3");
/// model.save_with(&folder, &options.max_shard_size(300))?;
/// assert_eq!(Checkpoint::open(&folder)?.metadata()["epoch"], "3");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// An option that applies to no tensor, two tensors with one key, and a value that would overflow the
/// dtype. What was at the path then stays.
#[derive(Default)]
#[must_use]
#[doc(alias("save_pretrained"))]
pub struct SaveOptions {
    only: Vec<Pattern>,
    rules: Vec<KeyRule>,
    pub(super) dtype: Option<Kind>,
    pub(super) metadata: BTreeMap<String, String>,
    pub(crate) max_shard_size: Option<u64>,
}

impl SaveOptions {
    /// Everything, under its own path and in its own dtype, in one file.
    pub fn new() -> Self {
        Self::default()
    }

    /// Writes only the tensors at and below `pattern`. A further call adds to them.
    pub fn only(mut self, pattern: &str) -> Self {
        self.only.push(Pattern::new(pattern));
        self
    }

    /// Leaves out the tensors at and below `pattern`, by their paths or by their new keys.
    pub fn ignore(self, pattern: &str) -> Self {
        self.with(KeyRule::Ignore(Pattern::new(pattern)))
    }

    /// Removes `prefix` from the paths that start with it.
    pub fn strip_prefix(self, prefix: &str) -> Self {
        self.with(KeyRule::StripPrefix(trim(prefix).into()))
    }

    /// Puts `prefix` before every path.
    pub fn add_prefix(self, prefix: &str) -> Self {
        self.with(KeyRule::AddPrefix(trim(prefix).into()))
    }

    /// As [`Checkpoint::rename`](super::Checkpoint::rename), from paths to keys.
    pub fn rename(self, from: &str, to: &str) -> Self {
        self.with(KeyRule::rename(from, to))
    }

    /// Writes floats as `T`, but for an optimizer's state.
    pub fn dtype<T: Float>(self) -> Self {
        Self { dtype: T::KIND, ..self }
    }

    /// Adds an entry to the file's metadata.
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// Makes the path a folder, with an index and files of at most `bytes` each. A tensor that is
    /// larger has a file of its own.
    pub fn max_shard_size(self, bytes: u64) -> Self {
        Self { max_shard_size: Some(bytes), ..self }
    }

    fn with(mut self, rule: KeyRule) -> Self {
        self.rules.push(rule);
        self
    }

    /// Leaves those of `rows` that are to be written, each with its key as its path.
    pub(super) fn select(&self, rows: &mut Vec<TensorEntry>) -> Result<()> {
        rows.retain(TensorEntry::is_saved);
        let covers = |pattern: &Pattern| rows.iter().any(|row| pattern.covers(&row.path));
        if let Some(idle) = self.only.iter().find(|pattern| !covers(pattern)) {
            return Err(idle.unmatched("tensor", rows.iter().map(|row| &*row.path)));
        }
        let mut mapper = KeyMapper::new(&self.rules);
        rows.retain_mut(|row| {
            let chosen =
                self.only.is_empty() || self.only.iter().any(|only| only.covers(&row.path));
            match chosen.then(|| mapper.path(&row.path)).flatten() {
                Some(std::borrow::Cow::Owned(key)) => row.path = key,
                Some(_) => {}
                None => return false,
            }
            true
        });
        mapper.check_all_used()
    }
}
