//! `Checkpoint`: an open checkpoint, and how to load it.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashSet;

use super::contents::OpenFiles;
use super::fields::Fields;
use super::files::Files;
use super::keys::KeyRule;
use super::plan::{LeftOut, LoadOptions, plan};
use super::stored::StoredTensor;
use super::{cannot, resting, single};
use crate::deferred::{self, Deferred};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::printable;
use crate::error::{Error, Result};
use crate::shape::Shape;
use crate::tensor::Tensor;
use crate::tree::pattern::{Pattern, trim};
use crate::tree::{self, LazyState, NodeMut, Tree, each_node_mut};
use crate::tree::{TensorEntry, table};

/// An open checkpoint, of safetensors or of `torch.save`, for a load with options.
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
///
/// # Errors
/// A file that cannot be read is an [`Io`](crate::ErrorKind::Io) error. One that is damaged or does not
/// fit is a [`Checkpoint`](crate::ErrorKind::Checkpoint) error, which lists every difference in its text
/// and in [`Error::missing_keys`] and the like.
#[must_use = "nothing is loaded until `load` or `build` is called"]
pub struct Checkpoint<'a> {
    path: PathBuf,
    files: Files<'a>,
    options: LoadOptions,
    progress: Option<Box<dyn FnMut(u64, u64) + 'a>>,
}

impl<'a> Checkpoint<'a> {
    /// Opens a file, a `.json` index of shards or a folder with either, and checks the headers.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let files = Files::open(path).map_err(|error| cannot("load", path, error))?;
        Ok(Self { path: path.into(), files, options: LoadOptions::default(), progress: None })
    }

    /// Opens the contents of one file, which it owns or borrows.
    pub fn from_bytes(bytes: impl Into<Cow<'a, [u8]>>) -> Result<Self> {
        let path = PathBuf::from("the checkpoint in memory");
        let files = Files::in_memory(bytes.into()).map_err(|error| cannot("load", &path, error))?;
        Ok(Self { path, files, options: LoadOptions::default(), progress: None })
    }

    /// Each tensor's key, shape and dtype, as the file has them.
    pub fn tensors(&self) -> &[StoredTensor] {
        &self.files.listing.tensors
    }

    /// The metadata of safetensors. For `torch.save`, the numbers and strings in its dictionaries, as text.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.files.listing.metadata
    }

    /// Each tensor's key and shape, as the file has them.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.files.listing.tensors.iter().map(|stored| (&*stored.key, &*stored.shape))
    }

    /// Reads one tensor onto `device`, by its key as the file has it. The file gives its run-time
    /// axes, and its dtype if `T` is dynamic. Another dtype is converted as in a load.
    pub fn tensor<S: Shape, T: DType, D: Device>(
        &self,
        key: &str,
        device: D,
    ) -> Result<Tensor<S, T, D>> {
        single::tensor(&self.files, &self.options.rules, key, device)
            .map_err(|error| cannot(&format!("read `{}` from", printable(key)), &self.path, error))
    }

    /// Removes `prefix` from the keys that start with it.
    pub fn strip_prefix(self, prefix: &str) -> Self {
        self.with(KeyRule::StripPrefix(trim(prefix).into()))
    }

    /// Puts `prefix` before every key.
    pub fn add_prefix(self, prefix: &str) -> Self {
        self.with(KeyRule::AddPrefix(trim(prefix).into()))
    }

    /// Replaces the first run of whole segments in each key that reads `from`. A `*` stands for
    /// one segment and carries it over: `rename("h.*.ln_1", "blocks.*.norm")`.
    pub fn rename(self, from: &str, to: &str) -> Self {
        self.with(KeyRule::rename(from, to))
    }

    /// Passes over the file's keys at and below `pattern`, as the file spells them or as renamed.
    /// `*` stands for any part of one segment, and `**` for any number of segments.
    pub fn ignore(self, pattern: &str) -> Self {
        self.with(KeyRule::Ignore(Pattern::new(pattern)))
    }

    /// Leaves the model's tensors at and below `pattern` as they are, whatever the file has there.
    pub fn keep(mut self, pattern: &str) -> Self {
        self.options.kept.push(Pattern::new(pattern));
        self
    }

    /// Has the load call `report` now and then with the bytes read so far and the total.
    pub fn progress(self, report: impl FnMut(u64, u64) + 'a) -> Self {
        Self { progress: Some(Box::new(report)), ..self }
    }

    fn with(mut self, rule: KeyRule) -> Self {
        self.options.rules.push(rule);
        self
    }

    /// Loads into `model`, which must have a tensor for each key and a key for each tensor.
    pub fn load(mut self, model: &mut (impl Tree + ?Sized)) -> Result<()> {
        self.load_into(model, None).map(drop)
    }

    /// Loads the tensors that both have, and returns what only one has. A wrong shape is still an
    /// error, as is a load of nothing or an option that applies to no key.
    #[doc(alias("strict"))]
    pub fn load_partial(mut self, model: &mut (impl Tree + ?Sized)) -> Result<LeftOut> {
        self.options.partial = true;
        self.load_into(model, None)
    }

    /// The model that `construct` and then [`load`](Self::load) give, without the time spent on
    /// random weights that nothing reads before the file replaces them.
    ///
    /// Until `train()` or `eval()` is called on it, the model evaluates under
    /// [`no_grad`](crate::no_grad) and trains otherwise. A layer that the constructor put in
    /// `Mode::Eval` stays there.
    #[doc(alias("from_pretrained"))]
    pub fn build<M: Tree>(self, construct: impl FnOnce() -> M) -> Result<M> {
        self.try_build(|| Ok(construct()))
    }

    /// As [`build`](Self::build), for a constructor that can fail.
    pub fn try_build<M: Tree, E: From<Error>>(
        mut self,
        construct: impl FnOnce() -> Result<M, E>,
    ) -> Result<M, E> {
        // A model that fails to load is dropped before `deferred`, and so is never filled.
        let (deferred, model) = deferred::defer(construct);
        let mut model = model?;
        self.load_into(&mut model, Some(&deferred))?;
        tree::each_mode(&mut model, tree::Mode::follow_autograd)?;
        Ok(model)
    }

    /// `deferred` is what the model's constructor has put off, in a build.
    fn load_into(
        &mut self,
        model: &mut (impl Tree + ?Sized),
        deferred: Option<&Deferred>,
    ) -> Result<LeftOut> {
        tree::require_writable(model)?;
        let contents = OpenFiles::new(&self.files, &self.options);
        let prepared = each_lazy_state(model, |at, value| value.prepare(at, &contents));
        let fields = prepared.and_then(|()| Fields::read(model, &contents, self.options.partial));
        let applied = contents.into_kept();
        let loaded = match fields {
            Ok(mut fields) => table(model).and_then(|mut rows| {
                rows.append(&mut fields.rows);
                let filled = self.fill(&rows, &applied, deferred);
                let mut left_out = filled.map_err(|error| cannot("load", &self.path, error))?;
                fields.assign(model)?;
                left_out.missing.extend(fields.left_out.missing);
                left_out.unused.extend(fields.left_out.unused);
                left_out.unused.sort_unstable();
                Ok(left_out)
            }),
            Err(error) => Err(cannot("load", &self.path, error)),
        };
        each_lazy_state(model, |_, value| {
            value.finish(loaded.is_ok());
            Ok(())
        })?;
        loaded
    }

    /// Checks the files against the model's `rows`, and then writes those.
    fn fill(
        &mut self,
        rows: &[TensorEntry],
        applied: &[bool],
        deferred: Option<&Deferred>,
    ) -> Result<LeftOut> {
        let plan = plan(&self.files, rows, &self.options, applied)?;
        let filled: FxHashSet<_> = plan.reads.iter().filter_map(|read| read.fills).collect();
        let write = || {
            // This load may itself be inside the constructor of a build.
            rows.iter().for_each(|row| deferred::before_use(&row.tensor));
            resting::load(&self.files, plan.reads, self.progress.as_deref_mut())
        };
        match deferred {
            Some(deferred) => deferred.finish(&filled, write)?,
            None => write()?,
        }
        Ok(plan.left_out)
    }
}

fn each_lazy_state(
    model: &mut (impl Tree + ?Sized),
    mut visit: impl FnMut(&tree::Path<'_>, &mut dyn LazyState) -> Result<()>,
) -> Result<()> {
    each_node_mut(model, |at, node| match node {
        NodeMut::LazyState(value) => visit(at, value),
        _ => Ok(()),
    })
}

impl fmt::Debug for Checkpoint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("path", &self.path).finish_non_exhaustive()
    }
}
