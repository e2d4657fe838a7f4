//! A model's parameters, by path.

mod freeze;
mod gradients;
mod init;
mod replace;
mod submodules;
mod summary;
mod zip;

use std::path::Path;

pub(crate) use gradients::Gradients;
use rustc_hash::FxHashSet;
pub use summary::Summary;
pub(crate) use summary::size;

pub use crate::moves::AnyLeaf;

use crate::checkpoint::{self, Checkpoint, SaveOptions};
use crate::dtype::Float;
use crate::error::Result;
use crate::sys::{autograd, inspect::inspect};
use crate::tensor::{Parameter, Tensor};
use crate::tree::pattern::Pattern;
use crate::tree::{self, Mode, Part, Submodule, TensorEntry, Tree, each_mode, each_tensor, table};

/// A value whose parameters have PyTorch's names. Derive it.
///
/// A [`Parameter`], trainable or frozen, and a raw tch tensor that trains are parameters. Every
/// other tensor is a buffer.
///
/// ```
/// use typetorch::{nn::Linear, prelude::*};
///
/// fn report(model: &impl Parameters) -> String {
///     format!("{} of {} train", model.trainable_count(), model.parameter_count())
/// }
/// let mut model = vec![Linear::<2, 2, Cpu>::new(Cpu), Linear::new(Cpu)];
/// model.freeze("0")?;
/// assert_eq!(report(&model), "6 of 12 train");
/// # Ok::<(), typetorch::Error>(())
/// ```
///
/// # Errors
/// A pattern that matches nothing, a value that does not fit, and a write behind a shared reference or
/// to a [`Shared`](crate::Shared) weight. The error has the tensor's [`path`](crate::Error::path).
///
/// # Panics
/// The methods that return no `Result` panic if a `RefCell` or lock in the value is held for writing.
#[doc(alias("Module", "VarStore"))]
pub trait Parameters: Tree {
    /// Each parameter with its path, such as `h.0.attn.c_attn.weight`, in the order of the fields.
    /// A tie is listed once, under its first path.
    #[track_caller]
    #[doc(alias("variables", "trainable_variables"))]
    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let named = |row: TensorEntry| {
            (row.path, Parameter { tensor: Tensor::assume(row.tensor.into_inner(), row.device) })
        };
        distinct(self, true).expect(UNLISTED).into_iter().map(named).collect()
    }

    /// Each tensor that is no parameter, as [`named_parameters`](Self::named_parameters) lists those.
    #[track_caller]
    #[doc(alias("buffers"))]
    fn named_buffers(&self) -> Vec<(String, Tensor)> {
        let named = |row: TensorEntry| (row.path.clone(), row.tensor());
        distinct(self, false).expect(UNLISTED).into_iter().map(named).collect()
    }

    /// Every tensor with its path, role and ties, in the order of the fields.
    #[doc(alias("state_dict"))]
    fn tensor_table(&self) -> Result<Vec<TensorEntry>> {
        table(self)
    }

    /// How many elements the parameters have. A tie counts once.
    #[track_caller]
    fn parameter_count(&self) -> usize {
        count(self, false).expect(UNLISTED)
    }

    /// How many elements the parameters that are not frozen have.
    #[track_caller]
    fn trainable_count(&self) -> usize {
        count(self, true).expect(UNLISTED)
    }

    /// Calls `visit` with each parameter and its path.
    #[track_caller]
    fn visit_parameters(&self, mut visit: impl FnMut(&str, &Parameter))
    where
        Self: Sized,
    {
        self.named_parameters().iter().for_each(|(path, parameter)| visit(path, parameter));
    }

    /// A handle on each parameter, in the order of [`named_parameters`](Self::named_parameters).
    #[track_caller]
    #[doc(alias("parameters"))]
    fn flatten_parameters(&self) -> Vec<Parameter> {
        self.named_parameters().into_iter().map(|(_, parameter)| parameter).collect()
    }

    /// Copies `values` into the parameters, in the order of
    /// [`flatten_parameters`](Self::flatten_parameters). Ties, views and gradients stay.
    ///
    /// Each value must have its parameter's shape, dtype and device, or nothing changes.
    fn replace_parameters(&mut self, values: &[Tensor]) -> Result<()> {
        tree::require_writable(self)?;
        replace::replace(&distinct(self, true)?, values)
    }

    /// Replaces each parameter's values with what `map` makes of it. Nothing is recorded for
    /// autograd, and nothing is written until every result is there and fits.
    fn map_parameters(&mut self, mut map: impl FnMut(&str, &Tensor) -> Tensor) -> Result<()>
    where
        Self: Sized,
    {
        tree::require_writable(self)?;
        let parameters = distinct(self, true)?;
        let values = parameters.iter().map(|row| Ok(map(&row.path, &row.readable()?)));
        let values = autograd::recording(false, || values.collect::<Result<Vec<_>>>())?;
        replace::replace(&parameters, &values)
    }

    /// Updates each parameter and buffer in place from the one at the same path in `other`.
    ///
    /// `update` gets the path, this value's tensor, and the other's with this one's device and dtype.
    /// It gets a tie once, and autograd records nothing. If the other value differs in a path or a
    /// shape, or lacks a tie, the error names the first such path and nothing has changed. If `update` leaves a
    /// tensor with another shape or dtype, the error names it, and the earlier ones have been updated.
    ///
    /// ```
    /// use typetorch::{nn::Linear, prelude::*};
    ///
    /// let (mut tuned, base) = (Linear::<2, 2, Cpu>::new(Cpu), Linear::<2, 2, Cpu>::new(Cpu));
    /// tuned.zip_tensors(&base, |_path, own, other| *own -= other)?; // what training has added
    /// # Ok::<(), typetorch::Error>(())
    /// ```
    fn zip_tensors(
        &mut self,
        other: &(impl Tree + ?Sized),
        mut update: impl FnMut(&str, &mut Tensor, &Tensor),
    ) -> Result<()>
    where
        Self: Sized,
    {
        tree::require_writable(self)?;
        zip::zip(&table(self)?, &table(other)?, &mut |path, own, other| {
            update(path, own, other);
            Ok(())
        })
    }

    /// Moves each parameter and buffer the share `weight` of the way to that of `other`, in place.
    /// Integers are copied.
    ///
    /// With `1.0 - decay` that is an exponential moving average, with `1.0 / n` for the nth model a
    /// mean, and with 1 a copy. It fails as [`zip_tensors`](Self::zip_tensors) does, and for a weight
    /// so small that a 16-bit tensor would round it away.
    #[doc(alias("ema", "lerp_", "AveragedModel"))]
    fn lerp_towards(&mut self, other: &(impl Tree + ?Sized), weight: f64) -> Result<()>
    where
        Self: Sized,
    {
        tree::require_writable(self)?;
        zip::lerp(&table(self)?, &table(other)?, weight)
    }

    /// The [`Part`] at and below `pattern`, to count, save or optimise.
    #[doc(alias("select", "filter", "get_submodule"))]
    fn part(&self, pattern: &str) -> Result<Part<&Self>>
    where
        Self: Sized,
    {
        Part::new(self, pattern)
    }

    /// The same part, to load, switch, step or move.
    fn part_mut(&mut self, pattern: &str) -> Result<Part<&mut Self>>
    where
        Self: Sized,
    {
        Part::new(self, pattern)
    }

    /// Calls `visit` with each sub-module whose type is `L`, and its path. If there is none, that is
    /// an error.
    ///
    /// ```
    /// use typetorch::{nn::Dropout, prelude::*};
    ///
    /// let mut model = (Dropout::new(0.1), vec![Dropout::new(0.2)]);
    /// model.visit_modules(|_path, dropout: &mut Dropout| Ok(dropout.p = 0.0))?;
    /// # Ok::<(), typetorch::Error>(())
    /// ```
    #[doc(alias("apply", "modules", "named_modules"))]
    fn visit_modules<L: 'static>(
        &mut self,
        mut visit: impl FnMut(&str, &mut L) -> Result<()>,
    ) -> Result<()>
    where
        Self: Sized + 'static,
    {
        submodules::visit::<L>(self, |at, module| {
            let found = Submodule::as_any(module).downcast_mut();
            found.map_or(Ok(false), |module| visit(&at.text(), module).map(|()| true))
        })
    }

    /// As [`visit_modules`](Self::visit_modules), for `L` with any generic arguments: every `Linear`,
    /// whatever its sizes. Their types differ, so `visit` has the methods of this trait for each.
    ///
    /// ```
    /// use typetorch::{nn::Linear, prelude::*};
    ///
    /// let mut model = (Linear::<2, 8, Cpu>::new(Cpu), Linear::<8, 3, Cpu>::new(Cpu));
    /// model.visit_modules_like::<Linear<1, 1>>(|_path, linear| {
    ///     linear.map_parameters(|_, p| p.randn_like() * 0.02)
    /// })?;
    /// # Ok::<(), typetorch::Error>(())
    /// ```
    fn visit_modules_like<L>(
        &mut self,
        mut visit: impl FnMut(&str, &mut &mut dyn Tree) -> Result<()>,
    ) -> Result<()>
    where
        Self: Sized,
    {
        submodules::visit::<L>(self, |at, module| {
            let alike = submodules::is_like::<L>(Submodule::type_name(module));
            if alike { visit(&at.text(), &mut (module as _)).map(|()| true) } else { Ok(false) }
        })
    }

    /// Stops training the parameters at and below `path`, and drops their gradients.
    ///
    /// In a path, `*` stands for any part of one segment and `**` for any number of segments. A
    /// path that matches no parameter is an error.
    #[doc(alias("requires_grad_"))]
    fn freeze(&mut self, path: &str) -> Result<()> {
        tree::require_writable(self)?;
        freeze::set_trainable(&table(self)?, &Pattern::new(path), false)
    }

    /// Undoes [`freeze`](Self::freeze) at and below `path`.
    fn unfreeze(&mut self, path: &str) -> Result<()> {
        tree::require_writable(self)?;
        freeze::set_trainable(&table(self)?, &Pattern::new(path), true)
    }

    /// Removes every gradient, as PyTorch's `zero_grad()` does.
    #[track_caller]
    #[doc(alias("zero_grad"))]
    fn clear_gradients(&mut self) {
        tree::require_writable(self).expect("cannot clear the gradients");
        let cleared = each_tensor(self, |_, leaf| autograd::clear_gradient(leaf.tch));
        cleared.expect("cannot clear the gradients");
    }

    /// Scales the gradients down, if need be, so that their joint 2-norm is at most `max_norm`.
    /// Returns the norm that they had. One that is not finite is an error, and changes nothing.
    #[doc(alias("clip_grad_norm_", "clip_grad_norm"))]
    fn clip_gradient_norm(&mut self, max_norm: f64) -> Result<f64> {
        tree::require_writable(self)?;
        gradients::clip_norm(&distinct(self, true)?, max_norm)
    }

    /// Sets every [`Mode`] in the value to training.
    #[track_caller]
    fn train(&mut self) {
        each_mode(self, |mode| *mode = Mode::Train).expect(UNSWITCHED);
    }

    /// Sets every [`Mode`] in the value to evaluation.
    #[track_caller]
    fn eval(&mut self) {
        each_mode(self, |mode| *mode = Mode::Eval).expect(UNSWITCHED);
    }

    /// Has each [`Stage`](crate::Stage) drop its activations and compute them again for the backward pass,
    /// or keep them. The gradients are the same either way.
    #[doc(alias("gradient_checkpointing_enable"))]
    fn recompute_stages(&mut self, on: bool) -> Result<()> {
        tree::each_stage(self, |choices| choices.recompute = on)
    }

    /// Has each [`Stage`](crate::Stage) compute in `T`, on a working copy of its weights, and give its results
    /// the dtype that its inputs had. `AnyDType` ends that.
    ///
    /// It reaches the floats whose types leave their dtype to run time, as they do after
    /// [`erase_dtypes`](crate::ToDevice::erase_dtypes).
    fn set_stage_arithmetic<T: Float>(&mut self) -> Result<()>
    where
        Self: Sized,
    {
        tree::each_stage(self, |choices| choices.arithmetic = T::KIND)
    }

    /// A table of the tensors' paths, shapes, dtypes, devices and ties, with totals. Print it.
    #[track_caller]
    fn summary(&self) -> Summary {
        table(self).and_then(|rows| Summary::new(&rows)).expect(UNLISTED)
    }

    /// Writes the parameters and buffers to a safetensors file.
    ///
    /// Whatever happens meanwhile, `path` holds either what it held or the whole new checkpoint,
    /// and that is on the disk when the call returns.
    fn save(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        self.save_with(path, &SaveOptions::new())
    }

    /// As [`save`](Self::save), with [options](SaveOptions). That holds for shards in a folder too.
    fn save_with(&self, path: impl AsRef<Path>, options: &SaveOptions) -> Result<()>
    where
        Self: Sized,
    {
        checkpoint::save(self, path.as_ref(), options)
    }

    /// Reads the parameters and buffers from a file of safetensors or of `torch.save`, an index of
    /// shards or a folder with either. Keys and shapes must match exactly; [`Checkpoint`] has the options.
    #[doc(alias("load_state_dict"))]
    fn load(&mut self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        Checkpoint::open(path)?.load(self)
    }
}

impl<M: Tree + ?Sized> Parameters for M {}

const UNSWITCHED: &str = "cannot switch between training and evaluation";
const UNLISTED: &str = "cannot list the tensors";

/// The parameters or else the buffers, with each tie once.
fn distinct(model: &(impl Tree + ?Sized), parameters: bool) -> Result<Vec<TensorEntry>> {
    let mut rows = table(model)?;
    rows.retain(|row| row.parameter == parameters && row.tie.is_none());
    // Whoever lists a copy's parameters means to use them as its own, as with tch's optimizers.
    for row in rows.iter().filter(|row| row.noted) {
        row.meta()?.note().inspect(|note| note.set_independent());
    }
    Ok(rows)
}

/// The elements of the distinct parameters, or of the `trainable` ones alone.
fn count(model: &(impl Tree + ?Sized), trainable: bool) -> Result<usize> {
    // It needs no paths, which would take three times as long.
    let (mut seen, mut total) = (FxHashSet::default(), 0);
    each_tensor(model, |_, leaf| {
        let meta = inspect(leaf.tch)?;
        if meta.is_parameter(leaf.declared.role)
            && (meta.trainable || !trainable)
            && seen.insert(meta.id)
        {
            total += meta.elements as usize;
        }
        Ok(())
    })?;
    Ok(total)
}
