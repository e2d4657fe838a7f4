//! `Checkpoint`: an open checkpoint, and how to load it.

use std::fmt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashSet;

use super::files::Files;
use super::keys::Rule;
use super::offers::FileOffers;
use super::plan::{Terms, plan};
use super::{cannot, read, single};
use crate::deferred::{self, Deferred};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::inventory::{Entry, inventory};
use crate::pattern::{Pattern, printable, trim};
use crate::shape::Shape;
use crate::tensor::Tensor;
use crate::tree::{self, Growing, Names, NodeMut, Walk};

/// An open safetensors checkpoint, for a load with options.
///
/// A load checks everything before it writes, so one that is refused leaves the model unchanged.
/// Prefixes and renames apply in the order of their calls.
///
/// ```
/// use typetorch::prelude::*;
///
/// #[derive(Parameters)]
/// struct Head {
///     weight: Parameter<S2<4, 2>, f32, Cpu>,
/// }
/// let new = || Head { weight: Parameter::normal(0.02, Cpu) };
///
/// let folder = tempfile::tempdir()?;
/// let path = folder.path().join("model.safetensors");
/// vec![new(), new()].save(&path)?;
/// let second = Checkpoint::open(&path)?.strip_prefix("1").ignore("0").build(new)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "nothing is loaded until `load` or `build` is called"]
pub struct Checkpoint<'a> {
    path: PathBuf,
    files: Files,
    terms: Terms,
    progress: Option<Box<dyn FnMut(u64, u64) + 'a>>,
}

/// What [`Checkpoint::load_partial`] left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LeftOut {
    /// The model's paths that the file lacks, in the order of the fields. They keep their values.
    pub missing: Vec<String>,
    /// The file's keys that the model lacks, sorted.
    pub unused: Vec<String>,
}

impl<'a> Checkpoint<'a> {
    /// Opens a safetensors file, a `.json` index of shards or a folder with either, and checks
    /// the headers.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let files = Files::open(path).map_err(|error| cannot("load", path, error))?;
        Ok(Self { path: path.into(), files, terms: Terms::default(), progress: None })
    }

    /// Each tensor's key and shape, as the file has them.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.files.tensors.iter().map(|stored| (&*stored.key, &*stored.info.shape))
    }

    /// Reads one tensor onto `device`, by its key as the file has it. The file gives its run-time
    /// axes, and its dtype if `T` is dynamic. Another dtype is converted as in a load.
    pub fn tensor<S: Shape, T: DType, D: Device>(
        &self,
        key: &str,
        device: D,
    ) -> Result<Tensor<S, T, D>> {
        single::tensor(&self.files, &self.terms.rules, key, device)
            .map_err(|error| cannot(&format!("read `{}` from", printable(key)), &self.path, error))
    }

    /// Removes `prefix` from the keys that start with it.
    pub fn strip_prefix(self, prefix: &str) -> Self {
        self.with(Rule::StripPrefix(trim(prefix).into()))
    }

    /// Puts `prefix` before every key.
    pub fn add_prefix(self, prefix: &str) -> Self {
        self.with(Rule::AddPrefix(trim(prefix).into()))
    }

    /// Replaces the first run of whole segments in each key that reads `from`. A `*` stands for
    /// one segment and carries it over: `rename("h.*.ln_1", "blocks.*.norm")`.
    pub fn rename(self, from: &str, to: &str) -> Self {
        self.with(Rule::rename(from, to))
    }

    /// Passes over the file's keys at and below `pattern`, as the file spells them or as renamed.
    /// `*` stands for any part of one segment, and `**` for any number of segments.
    pub fn ignore(self, pattern: &str) -> Self {
        self.with(Rule::Ignore(Pattern::new(pattern)))
    }

    /// Leaves the model's tensors at and below `pattern` as they are, whatever the file has there.
    pub fn keep(mut self, pattern: &str) -> Self {
        self.terms.kept.push(Pattern::new(pattern));
        self
    }

    /// Has the load call `report` now and then with the bytes read so far and the total.
    pub fn progress(self, report: impl FnMut(u64, u64) + 'a) -> Self {
        Self { progress: Some(Box::new(report)), ..self }
    }

    fn with(mut self, rule: Rule) -> Self {
        self.terms.rules.push(rule);
        self
    }

    /// Loads into `model`, which must have a tensor for each key and a key for each tensor.
    pub fn load(mut self, model: &mut (impl Walk<Names> + ?Sized)) -> Result<()> {
        self.load_into(model, None).map(drop)
    }

    /// Loads the tensors that both have, and returns what only one has. A wrong shape is still an
    /// error, as is a load of nothing or an option that applies to no key.
    pub fn load_partial(mut self, model: &mut (impl Walk<Names> + ?Sized)) -> Result<LeftOut> {
        self.terms.partial = true;
        self.load_into(model, None)
    }

    /// The model that `construct` and then [`load`](Self::load) give, without the time spent on
    /// random weights that nothing reads before the file replaces them.
    ///
    /// Until `train()` or `eval()` is called on it, the model evaluates under
    /// [`no_grad`](crate::no_grad) and trains otherwise. A layer that the constructor put in
    /// `Mode::Eval` stays there.
    pub fn build<M: Walk<Names>>(self, construct: impl FnOnce() -> M) -> Result<M> {
        self.try_build(|| Ok(construct()))
    }

    /// As [`build`](Self::build), for a constructor that can fail.
    pub fn try_build<M: Walk<Names>, E: From<Error>>(
        mut self,
        construct: impl FnOnce() -> Result<M, E>,
    ) -> Result<M, E> {
        // A model that fails to load is dropped before `deferred`, and so is never filled.
        let (deferred, model) = deferred::defer(construct);
        let mut model = model?;
        self.load_into(&mut model, Some(&deferred))?;
        model.walk_mut(&tree::Path::ROOT, &mut |_, node| {
            if let NodeMut::Mode(mode) = node {
                mode.follow_autograd();
            }
            Ok(())
        })?;
        Ok(model)
    }

    /// `deferred` is what the model's constructor has put off, in a build.
    fn load_into(
        &mut self,
        model: &mut (impl Walk<Names> + ?Sized),
        deferred: Option<&Deferred>,
    ) -> Result<LeftOut> {
        tree::require_writable(model)?;
        let offers = FileOffers::new(&self.files, &self.terms);
        let prepared = each_growing(model, |at, value| value.prepare(at, &offers));
        let applied = offers.into_kept();
        let loaded = match prepared {
            Ok(()) => inventory(model).and_then(|entries| {
                self.fill(&entries, &applied, deferred)
                    .map_err(|error| cannot("load", &self.path, error))
            }),
            Err(error) => Err(cannot("load", &self.path, error)),
        };
        each_growing(model, |_, value| {
            value.finish(loaded.is_ok());
            Ok(())
        })?;
        loaded
    }

    /// Checks the files against the model's `entries`, and then writes those.
    fn fill(
        &mut self,
        entries: &[Entry],
        applied: &[bool],
        deferred: Option<&Deferred>,
    ) -> Result<LeftOut> {
        let plan = plan(&self.files, entries, &self.terms, applied)?;
        let filled: FxHashSet<_> = plan.reads.iter().filter_map(|read| read.fills).collect();
        let write = || {
            // This load may itself be inside the constructor of a build.
            entries.iter().for_each(|entry| deferred::before_use(&entry.tensor));
            read::carry_out(&self.files, plan.reads, self.progress.as_deref_mut())
        };
        match deferred {
            Some(deferred) => deferred.finish(&filled, write)?,
            None => write()?,
        }
        Ok(plan.left_out)
    }
}

fn each_growing(
    model: &mut (impl Walk<Names> + ?Sized),
    mut visit: impl FnMut(&tree::Path<'_>, &mut dyn Growing) -> Result<()>,
) -> Result<()> {
    model.walk_mut(&tree::Path::ROOT, &mut |at, node| match node {
        NodeMut::Growing(value) => visit(at, value),
        _ => Ok(()),
    })
}

impl fmt::Debug for Checkpoint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("path", &self.path).finish_non_exhaustive()
    }
}
