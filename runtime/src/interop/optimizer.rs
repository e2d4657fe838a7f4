//! tch's optimizers, which here refuse to step on a store that its model has left.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use tch::nn::{self, VarStore, Variables};
use tch::{TchError, Tensor};

use crate::error::Result;
use crate::locked::Locked;
use crate::sys::inspect::inspect;
use crate::sys::note::Note;

/// [`tch::nn::OptimizerConfig`], for an [`Optimizer`] that notices a moved model.
pub trait OptimizerConfig: Sized {
    /// An optimizer for the variables of `store`.
    fn build(self, store: &VarStore, learning_rate: f64) -> Result<Optimizer, TchError>;
}

impl<C: nn::OptimizerConfig> OptimizerConfig for C {
    fn build(self, store: &VarStore, learning_rate: f64) -> Result<Optimizer, TchError> {
        let inner = nn::OptimizerConfig::build(self, store, learning_rate)?;
        Ok(Optimizer { inner, variables: Arc::clone(&store.variables_) })
    }
}

/// [`tch::nn::Optimizer`], to which it dereferences.
///
/// # Panics
/// A step panics if the gradient went to a moved or cast copy of the store's variables.
#[derive(Debug)]
pub struct Optimizer {
    inner: nn::Optimizer,
    variables: Arc<Mutex<Variables>>,
}

macro_rules! steps {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        #[doc = concat!("[`tch::nn::Optimizer::", stringify!($name), "`].")]
        #[track_caller]
        pub fn $name(&mut self, $($argument: $type),*) {
            self.inner.$name($($argument),*);
            if let Err(error) = self.expect_no_lost_gradient() {
                panic!("{error}; to train a moved model, use `typetorch::optim`");
            }
        }
    )*};
}

impl Optimizer {
    steps! {
        step();
        backward_step(loss: &Tensor);
        backward_step_clip(loss: &Tensor, max: f64);
        backward_step_clip_norm(loss: &Tensor, max: f64);
    }

    fn expect_no_lost_gradient(&self) -> Result<()> {
        let variables = self.variables.locked();
        variables.named_variables.iter().try_for_each(|(name, variable)| {
            let note = inspect(variable)?.note();
            note.map_or(Ok(()), Note::expect_no_lost_gradient).map_err(|error| error.at(name))
        })
    }
}

impl Deref for Optimizer {
    type Target = nn::Optimizer;

    fn deref(&self) -> &nn::Optimizer {
        &self.inner
    }
}

impl DerefMut for Optimizer {
    fn deref_mut(&mut self) -> &mut nn::Optimizer {
        &mut self.inner
    }
}
