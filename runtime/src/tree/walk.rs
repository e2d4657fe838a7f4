//! The traversal, and what it finds.

use std::any::{Any, type_name};

use tch::Kind;

use super::rows::Rows;
use super::stored::Stored;
use super::{Choices, LazyState, Mode, Path};
use crate::device::{AnyDevice, Placement};
use crate::error::{Error, ErrorKind, Result};
use crate::shape::{self, AxisSpec};
use crate::sys::inspect::{Id, TensorMeta, inspect};
use crate::sys::note::Note;

/// Marks the [`Tree`] that `#[derive(ToDevice)]` writes.
pub enum Moves {}

/// Marks the [`Tree`] that `#[derive(Parameters)]` writes.
pub enum Names {}

/// A value whose leaves can be visited, always in the same order.
///
/// `M` says which derive wrote the impl, so that each works alone and containers are written once.
/// Every `Tree` has the methods of [`Parameters`](crate::Parameters), also as a trait object:
///
/// ```
/// use typetorch::{nn::Linear, prelude::*, tree::Tree};
///
/// let layers: Vec<Box<dyn Tree>> = vec![Box::new(Linear::<2, 3, Cpu>::new(Cpu))];
/// assert_eq!(layers.parameter_count(), 9);
/// ```
///
/// # Errors
/// A walk fails at a cell or lock that is held for writing, or if values nest more than 512 deep.
#[diagnostic::on_unimplemented(
    message = "`{Self}` lacks a typetorch derive",
    note = "add `#[derive(ToDevice)]` to move it, and `#[derive(Parameters)]` to name its parameters"
)]
pub trait Tree<M = Names> {
    /// Visits each node. A wrapper passes the call on to what it wraps.
    fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()>;

    /// Visits each node that can be changed, in the same order. If `'s` is `'static`, a visitor can downcast.
    fn walk_mut<'a, 's: 'a>(
        &'a mut self,
        at: &Path<'_>,
        visit: &mut dyn VisitMut<'a, 's>,
    ) -> Result<()>
    where
        Self: 's;

    /// True if no value of the type has a node, so that a long list of them need not be walked.
    fn is_tensor_free() -> bool
    where
        Self: Sized,
    {
        false
    }
}

/// What [`Tree::walk`] calls.
pub type Visit<'v> = dyn FnMut(&Path<'_>, Node<'_>) -> Result<()> + 'v;

/// What [`Tree::walk_mut`] calls.
pub trait VisitMut<'a, 's> {
    #[doc(hidden)]
    fn node(&mut self, at: &Path<'_>, node: NodeMut<'a>) -> Result<()>;

    /// Called for each struct and enum, before its fields are visited.
    #[doc(hidden)]
    fn submodule(&mut self, _: &Path<'_>, _: &mut (dyn Submodule + 's)) -> Result<()> {
        Ok(())
    }
}

impl<'a, F: FnMut(&Path<'_>, NodeMut<'a>) -> Result<()>> VisitMut<'a, '_> for F {
    fn node(&mut self, at: &Path<'_>, node: NodeMut<'a>) -> Result<()> {
        self(at, node)
    }
}

/// A struct or enum in a model, whose type a visitor can ask for.
pub trait Submodule: Tree {
    fn type_name(&self) -> &'static str {
        type_name::<Self>()
    }

    fn as_any(&mut self) -> &mut dyn Any
    where
        Self: 'static;
}

#[diagnostic::do_not_recommend]
impl<T: Tree> Submodule for T {
    fn as_any(&mut self) -> &mut dyn Any
    where
        Self: 'static,
    {
        self
    }
}

/// Something that a walk finds.
pub enum Node<'a> {
    /// A typed or raw tensor, or a parameter.
    Tensor(LeafRef<'a>),
    /// A user's [`Leaf`](super::Leaf), with its `location()` and `bytes()`.
    #[allow(missing_docs)]
    Custom { device: Option<AnyDevice>, bytes: usize },
    /// A layer's switch between training and evaluation.
    Mode,
    /// A [`Stage`](crate::Stage), before its module.
    Stage(&'a Choices),
    /// A plain value that checkpoints hold.
    Stored(&'a dyn Stored),
    /// Anything that a [`Part`](super::Part) leaves out.
    Unselected,
}

/// Something that a mutable walk finds.
pub enum NodeMut<'a> {
    /// A typed or raw tensor, or a parameter.
    Tensor(LeafMut<'a>),
    /// A layer's switch between training and evaluation.
    Mode(&'a mut Mode),
    /// How a [`Stage`](crate::Stage) runs.
    Stage(&'a mut Choices),
    /// A plain value that checkpoints hold.
    Stored(&'a mut dyn Stored),
    /// Plain data with one item for each row of a batch.
    Rows(&'a mut dyn Rows),
    /// An optimizer's state, in place of its tensors.
    LazyState(&'a mut dyn LazyState),
}

/// A leaf that a walk has reached.
#[derive(Clone, Copy)]
pub struct LeafRef<'a> {
    pub(crate) tch: &'a tch::Tensor,
    /// `None` for a raw tensor, which carries no logical device.
    pub(crate) device: Option<AnyDevice>,
    pub(crate) declared: &'static LeafType,
}

/// A leaf whose tensor may be replaced by another that agrees with `declared` and `device`.
pub struct LeafMut<'a> {
    pub(crate) tch: &'a mut tch::Tensor,
    pub(crate) device: Option<&'a mut AnyDevice>,
    pub(crate) declared: &'static LeafType,
}

/// What a leaf's type says.
pub(crate) struct LeafType {
    pub role: Role,
    pub axes: Option<&'static [AxisSpec]>,
    pub kind: Option<Kind>,
    pub placement: Placement,
}

impl LeafType {
    /// Refuses a tensor whose shape a leaf of this type cannot have.
    pub fn check_shape(&self, tensor: &tch::Tensor) -> Result<()> {
        let meta = inspect(tensor)?;
        if shape::admits(self.axes, meta.sizes()) {
            return Ok(());
        }
        let (expected, found) = (shape::describe(self.axes), meta.sizes());
        let message = format!(
            "it would have shape {found:?}, but its type says {expected}: an axis that changes must be \
             `Batch`, `Dyn` or a parameter marked `#[typetorch(batch)]`"
        );
        Err(Error::new(ErrorKind::Shape, message))
    }
}

/// Which of the three leaf types a leaf is, ordered so that tied handles take the greatest role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Tensor,
    /// A `tch::Tensor`.
    Raw,
    Parameter,
}

impl TensorMeta<'_> {
    /// Whether a leaf with this tensor is a `Parameter`, or a raw one that trains or was frozen.
    pub(crate) fn is_parameter(&self, role: Role) -> bool {
        let trains = || self.trainable || self.note().is_some_and(Note::is_frozen);
        role == Role::Parameter || role == Role::Raw && trains()
    }
}

/// Whether two devices count as one. A `raw` tensor on the CPU is on every logical CPU.
pub(crate) fn same_device(a: AnyDevice, b: AnyDevice, raw: bool) -> bool {
    a == b || (raw && a.is_cpu() && b.is_cpu())
}

impl LeafRef<'_> {
    /// Where the leaf is: `None` if it is undefined, and `cpu:0` for a raw tensor on the CPU.
    pub(crate) fn location(&self) -> Result<Option<AnyDevice>> {
        if self.device.is_some() {
            return Ok(self.device);
        }
        let meta = inspect(self.tch)?;
        meta.defined().then(|| meta.device()).transpose()
    }

    pub(crate) fn is_parameter(&self) -> Result<bool> {
        Ok(inspect(self.tch)?.is_parameter(self.declared.role))
    }
}

impl<'a> LeafMut<'a> {
    pub(crate) fn into_ref(self) -> LeafRef<'a> {
        LeafRef { tch: self.tch, device: self.device.copied(), declared: self.declared }
    }

    /// Makes the leaf a handle on `tensor`, which is on a `device` that its type allows.
    pub(crate) fn set(self, tensor: &tch::Tensor, device: AnyDevice) {
        *self.tch = tensor.shallow_clone();
        self.device.into_iter().for_each(|own| *own = device);
    }
}

/// Visits the nodes of `value` that can be changed.
pub(crate) fn each_node_mut<'a, M>(
    value: &'a mut (impl Tree<M> + ?Sized),
    mut visit: impl FnMut(&Path<'_>, NodeMut<'a>) -> Result<()>,
) -> Result<()> {
    value.walk_mut(&Path::ROOT, &mut visit)
}

/// Visits the tensors of `value`. An error of `visit` gets the leaf's path.
pub(crate) fn each_tensor<M>(
    value: &(impl Tree<M> + ?Sized),
    mut visit: impl FnMut(&Path<'_>, LeafRef<'_>) -> Result<()>,
) -> Result<()> {
    value.walk(&Path::ROOT, &mut |at, node| match node {
        Node::Tensor(leaf) => visit(at, leaf).map_err(|error| error.at(at)),
        _ => Ok(()),
    })
}

/// As [`each_tensor`], for replacing them.
pub(crate) fn each_tensor_mut<'a, M>(
    value: &'a mut (impl Tree<M> + ?Sized),
    mut visit: impl FnMut(&Path<'_>, LeafMut<'a>) -> Result<()>,
) -> Result<()> {
    each_node_mut(value, |at, node| match node {
        NodeMut::Tensor(leaf) => visit(at, leaf).map_err(|error| error.at(at)),
        _ => Ok(()),
    })
}

/// Replaces each tensor for whose identity `new` gives another, with the device that it is on.
pub(crate) fn replace_by_id<'t, M>(
    value: &mut impl Tree<M>,
    new: impl Fn(Id) -> Option<(&'t tch::Tensor, AnyDevice)>,
) -> Result<()> {
    each_tensor_mut(value, |_, leaf| {
        if let Some((tensor, device)) = new(inspect(leaf.tch)?.id) {
            leaf.set(tensor, device);
        }
        Ok(())
    })
}
