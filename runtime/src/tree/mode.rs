//! `Mode`: a layer's switch between training and evaluation.

use std::fmt;

use super::{Context, Node, NodeMut, Path, Rebuild, Tree, each_node_mut, walks};
use crate::error::Result;
use crate::sys::autograd;

/// Whether a layer is training or evaluating. A field of this type follows its model's switch.
///
/// Ask it with [`is_training`](Self::is_training), or with `== Mode::Train`. It cannot be matched by
/// a pattern, because the answer can depend on the thread: until `train()` or `eval()` is called, a
/// model from [`Checkpoint::build`](crate::Checkpoint::build) evaluates under
/// [`no_grad`](crate::no_grad) and trains otherwise.
///
/// ```
/// use typetorch::prelude::*;
///
/// #[derive(Parameters)]
/// struct Noise(Mode);
///
/// let mut layer = Noise(Mode::Train);
/// layer.eval();
/// assert!(!layer.0.is_training());
/// ```
#[derive(Clone, Copy, Default)]
pub struct Mode(Setting);

#[derive(Clone, Copy, Debug, Default)]
enum Setting {
    #[default]
    Train,
    Eval,
    /// Trains where autograd is recording.
    Auto,
}

#[allow(non_upper_case_globals)]
impl Mode {
    /// Dropout is on, and batch statistics are used and updated.
    pub const Train: Self = Self(Setting::Train);

    /// Dropout is off, and running statistics are used.
    pub const Eval: Self = Self(Setting::Eval);

    /// Whether a forward pass on this thread, now, is one of training.
    pub fn is_training(self) -> bool {
        match self.0 {
            Setting::Train => true,
            Setting::Eval => false,
            Setting::Auto => autograd::is_recording(),
        }
    }

    /// Makes a layer that trains do so only where autograd is recording.
    pub(crate) fn follow_autograd(&mut self) {
        if let Setting::Train = self.0 {
            self.0 = Setting::Auto;
        }
    }
}

/// Two modes are equal if a layer would now do the same in both.
impl PartialEq for Mode {
    fn eq(&self, other: &Self) -> bool {
        self.is_training() == other.is_training()
    }
}

impl Eq for Mode {}

impl fmt::Debug for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl<M> Tree<M> for Mode {
    walks! {
        |self, at, visit|
        visit(at, Node::Mode),
        visit.node(at, NodeMut::Mode(self))
    }
}

impl Rebuild<Self> for Mode {
    fn rebuild(source: &Self, _: &Path<'_>, _: Context<'_>) -> Result<Self> {
        Ok(*source)
    }
}

/// Calls `change` with each `Mode` in `value`.
pub(crate) fn each_mode<M>(
    value: &mut (impl Tree<M> + ?Sized),
    change: impl Fn(&mut Mode),
) -> Result<()> {
    each_node_mut(value, |_, node| {
        if let NodeMut::Mode(mode) = node {
            change(mode);
        }
        Ok(())
    })
}
