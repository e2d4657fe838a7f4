//! A model's parameters, by path.

mod freeze;
mod gradients;
mod init;
mod replace;
mod summary;

use std::path::Path;

use rustc_hash::FxHashSet;
pub use summary::Summary;

use crate::checkpoint::{self, Checkpoint};
use crate::error::Result;
use crate::inventory::{Entry, inventory};
use crate::parameter::Parameter;
use crate::pattern::Pattern;
use crate::sys::autograd;
use crate::sys::inspect::inspect;
use crate::tensor::Tensor;
use crate::tree::{self, Mode, Names, NodeMut, Walk, each_tensor};

/// A value whose parameters have PyTorch's names. Derive it.
///
/// A [`Parameter`], trainable or frozen, and a raw tch tensor that trains are parameters. Every
/// other tensor is a buffer.
///
/// # Panics
/// The methods that return no `Result` panic if a `RefCell` or lock in the value is held for writing.
pub trait Parameters: Walk<Names> {
    /// Each parameter with its path, such as `h.0.attn.c_attn.weight`, in the order of the fields.
    /// A tie is listed once, under its first path.
    #[track_caller]
    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let named = |entry: Entry| {
            (entry.path, Parameter { tensor: Tensor::assume(entry.tensor, entry.device) })
        };
        distinct(self, true).expect(UNLISTED).into_iter().map(named).collect()
    }

    /// Each tensor that is no parameter, as [`named_parameters`](Self::named_parameters) lists those.
    #[track_caller]
    fn named_buffers(&self) -> Vec<(String, Tensor)> {
        let named = |entry: Entry| (entry.path, Tensor::assume(entry.tensor, entry.device));
        distinct(self, false).expect(UNLISTED).into_iter().map(named).collect()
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
        let values = parameters.iter().map(|entry| map(&entry.path, &entry.handle()));
        replace::replace(&parameters, &autograd::recording(false, || values.collect::<Vec<_>>()))
    }

    /// Stops training the parameters at and below `path`, and drops their gradients.
    ///
    /// In a path, `*` stands for any part of one segment and `**` for any number of segments. A
    /// path that matches no parameter is an error.
    fn freeze(&mut self, path: &str) -> Result<()> {
        tree::require_writable(self)?;
        freeze::set_trainable(&inventory(self)?, &Pattern::new(path), false)
    }

    /// Undoes [`freeze`](Self::freeze) at and below `path`.
    fn unfreeze(&mut self, path: &str) -> Result<()> {
        tree::require_writable(self)?;
        freeze::set_trainable(&inventory(self)?, &Pattern::new(path), true)
    }

    /// Removes every gradient, as PyTorch's `zero_grad()` does.
    #[track_caller]
    fn clear_gradients(&mut self) {
        tree::require_writable(self).expect("cannot clear the gradients");
        let cleared = each_tensor(self, |_, leaf| autograd::clear_gradient(leaf.tch));
        cleared.expect("cannot clear the gradients");
    }

    /// Scales the gradients down, if need be, so that their joint 2-norm is at most `max_norm`.
    /// Returns the norm that they had. One that is not finite is an error, and changes nothing.
    fn clip_gradient_norm(&mut self, max_norm: f64) -> Result<f64> {
        tree::require_writable(self)?;
        gradients::clip_norm(&distinct(self, true)?, max_norm)
    }

    /// Sets every [`Mode`] in the value to training.
    #[track_caller]
    fn train(&mut self) {
        set_mode(self, Mode::Train);
    }

    /// Sets every [`Mode`] in the value to evaluation.
    #[track_caller]
    fn eval(&mut self) {
        set_mode(self, Mode::Eval);
    }

    /// A table of the tensors' paths, shapes, dtypes, devices and ties, with totals. Print it.
    #[track_caller]
    fn summary(&self) -> Summary {
        inventory(self).and_then(|entries| Summary::new(&entries)).expect(UNLISTED)
    }

    /// Writes the parameters and buffers to a safetensors file.
    ///
    /// Whatever happens meanwhile, `path` holds either what it held or the whole new checkpoint,
    /// and that is on the disk when the call returns.
    fn save(&self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        checkpoint::save(&inventory(self)?, path.as_ref())
    }

    /// Reads the parameters and buffers from a safetensors file, an index of shards or a folder
    /// with either. Keys and shapes must match exactly; [`Checkpoint`] has the options.
    fn load(&mut self, path: impl AsRef<Path>) -> Result<()>
    where
        Self: Sized,
    {
        Checkpoint::open(path)?.load(self)
    }
}

impl<M: Walk<Names> + ?Sized> Parameters for M {}

const UNLISTED: &str = "cannot list the tensors";

/// The parameters or else the buffers, with each tie once.
fn distinct(model: &(impl Walk<Names> + ?Sized), parameters: bool) -> Result<Vec<Entry>> {
    let mut entries = inventory(model)?;
    entries.retain(|entry| entry.parameter == parameters && entry.tie.is_none());
    // Whoever lists a copy's parameters means to use them as its own, as with tch's optimizers.
    for entry in &entries {
        entry.facts()?.note().inspect(|note| note.set_independent());
    }
    Ok(entries)
}

/// The elements of the distinct parameters, or of the `trainable` ones alone.
fn count(model: &(impl Walk<Names> + ?Sized), trainable: bool) -> Result<usize> {
    let (mut seen, mut total) = (FxHashSet::default(), 0);
    each_tensor(model, |_, leaf| {
        let facts = inspect(leaf.tch)?;
        if leaf.is_parameter()? && (facts.trainable || !trainable) && seen.insert(facts.id) {
            total += facts.elements as usize;
        }
        Ok(())
    })?;
    Ok(total)
}

#[track_caller]
fn set_mode(model: &mut (impl Walk<Names> + ?Sized), mode: Mode) {
    let walked = model.walk_mut(&tree::Path::ROOT, &mut |_, node| {
        if let NodeMut::Mode(switch) = node {
            *switch = mode;
        }
        Ok(())
    });
    walked.expect("cannot switch between training and evaluation");
}
