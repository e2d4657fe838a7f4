//! The traversal, and what it finds.

use tch::Kind;

use super::rows::Rows;
use super::{Growing, Mode, Path};
use crate::device::{AnyDevice, Placement};
use crate::error::Result;
use crate::shape::AxisSpec;
use crate::sys::inspect::inspect;

/// The walk that `#[derive(ToDevice)]` writes.
pub enum Moves {}

/// The walk that `#[derive(Parameters)]` writes.
pub enum Names {}

/// A value whose leaves can be visited, always in the same order.
///
/// `M` says which derive wrote the impl, so that each works alone and containers are written once.
#[diagnostic::on_unimplemented(
    message = "`{Self}` lacks a typetorch derive",
    note = "add `#[derive(ToDevice)]` to move it, and `#[derive(Parameters)]` to name its parameters"
)]
pub trait Walk<M> {
    /// Visits each node.
    fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()>;

    /// Visits each node that can be changed, in the same order.
    fn walk_mut<'a>(&'a mut self, at: &Path<'_>, visit: &mut VisitMut<'a, '_>) -> Result<()>;

    /// True if no value of the type has a node, so that a long list of them need not be walked.
    fn is_inert() -> bool
    where
        Self: Sized,
    {
        false
    }
}

/// What [`Walk::walk`] calls.
pub type Visit<'v> = dyn FnMut(&Path<'_>, Node<'_>) -> Result<()> + 'v;

/// What [`Walk::walk_mut`] calls.
pub type VisitMut<'a, 'v> = dyn FnMut(&Path<'_>, NodeMut<'a>) -> Result<()> + 'v;

/// Something that a walk finds.
pub enum Node<'a> {
    /// A typed or raw tensor, or a parameter.
    Tensor(LeafRef<'a>),
    /// A user's [`Leaf`](super::Leaf), with its answers.
    #[allow(missing_docs)]
    Custom { device: Option<AnyDevice>, bytes: usize },
    /// Plain data with this many rows of a batch.
    Rows(usize),
}

/// Something that a mutable walk finds.
pub enum NodeMut<'a> {
    /// A typed or raw tensor, or a parameter.
    Tensor(LeafMut<'a>),
    /// A layer's switch between training and evaluation.
    Mode(&'a mut Mode),
    /// Plain data with one item for each row of a batch.
    Rows(&'a mut dyn Rows),
    /// An optimizer's state, in place of its tensors.
    Growing(&'a mut dyn Growing),
}

/// A leaf that a walk has reached.
#[derive(Clone, Copy)]
pub struct LeafRef<'a> {
    pub(crate) tch: &'a tch::Tensor,
    /// `None` for a raw tensor, which carries no logical device.
    pub(crate) device: Option<AnyDevice>,
    pub(crate) spec: &'static Spec,
}

/// A leaf whose tensor may be replaced by another that agrees with `spec` and `device`.
pub struct LeafMut<'a> {
    pub(crate) tch: &'a mut tch::Tensor,
    pub(crate) device: Option<AnyDevice>,
    pub(crate) spec: &'static Spec,
}

/// What a leaf's type says.
pub(crate) struct Spec {
    pub role: Role,
    pub axes: Option<&'static [AxisSpec]>,
    pub kind: Option<Kind>,
    pub placement: Placement,
}

/// Which of the three leaf types a leaf is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Parameter,
    Tensor,
    Raw,
}

impl LeafRef<'_> {
    /// Where the leaf is: `None` if it is undefined, and `cpu:0` for a raw tensor on the CPU.
    pub(crate) fn location(&self) -> Result<Option<AnyDevice>> {
        if self.device.is_some() {
            return Ok(self.device);
        }
        let facts = inspect(self.tch)?;
        facts.defined().then(|| facts.device()).transpose()
    }

    /// Whether this is a `Parameter`, or a raw autograd leaf that requires a gradient.
    pub(crate) fn is_parameter(&self) -> Result<bool> {
        Ok(match self.spec.role {
            Role::Parameter => true,
            Role::Tensor => false,
            Role::Raw => inspect(self.tch)?.trainable,
        })
    }
}

impl LeafMut<'_> {
    pub(crate) fn as_ref(&self) -> LeafRef<'_> {
        LeafRef { tch: self.tch, device: self.device, spec: self.spec }
    }
}

/// Visits the tensors of `value`. An error of `visit` gets the leaf's path.
pub(crate) fn each_tensor<M>(
    value: &(impl Walk<M> + ?Sized),
    mut visit: impl FnMut(&Path<'_>, LeafRef<'_>) -> Result<()>,
) -> Result<()> {
    value.walk(&Path::ROOT, &mut |at, node| match node {
        Node::Tensor(leaf) => visit(at, leaf).map_err(|error| error.at(at)),
        _ => Ok(()),
    })
}

/// As [`each_tensor`], for replacing them.
pub(crate) fn each_tensor_mut<'a, M>(
    value: &'a mut (impl Walk<M> + ?Sized),
    mut visit: impl FnMut(&Path<'_>, LeafMut<'a>) -> Result<()>,
) -> Result<()> {
    value.walk_mut(&Path::ROOT, &mut |at, node| match node {
        NodeMut::Tensor(leaf) => visit(at, leaf).map_err(|error| error.at(at)),
        _ => Ok(()),
    })
}
