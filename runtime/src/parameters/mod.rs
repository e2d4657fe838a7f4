//! A model's parameters, by path.

use rustc_hash::FxHashSet;

use crate::parameter::Parameter;
use crate::sys::inspect::inspect;
use crate::tensor::Tensor;
use crate::tree::{Names, Walk, each_tensor};

/// A value whose parameters have PyTorch's names. Derive it.
///
/// # Panics
/// The methods that return no `Result` panic if a `RefCell` or lock in the value is held for writing.
pub trait Parameters: Walk<Names> {
    /// Each parameter with its path, such as `h.0.attn.c_attn.weight`, in the order of the fields.
    /// A tie is listed once, under its first path.
    #[track_caller]
    fn named_parameters(&self) -> Vec<(String, Parameter)> {
        let (mut seen, mut named) = (FxHashSet::default(), Vec::new());
        let walked = each_tensor(self, |at, leaf| {
            if leaf.is_parameter()? && seen.insert(inspect(leaf.tch)?.id) {
                let tensor =
                    Tensor::assume(leaf.tch.shallow_clone(), leaf.location()?.unwrap_or_default());
                named.push((at.to_string(), Parameter { tensor }));
            }
            Ok(())
        });
        walked.expect("cannot list the parameters");
        named
    }

    /// How many elements the parameters have. A tie counts once.
    #[track_caller]
    fn parameter_count(&self) -> usize {
        self.named_parameters().iter().map(|(_, parameter)| parameter.as_tch().numel()).sum()
    }
}

impl<M: Walk<Names> + ?Sized> Parameters for M {}
