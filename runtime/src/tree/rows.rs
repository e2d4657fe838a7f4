//! The rows of a batch: which axis counts them, and plain data that has one item for each.

use std::{any::Any, collections::VecDeque, ops::Range};

use super::{Batching, LeafRef, Path, Role, Spec};
use crate::error::{Error, ErrorKind, Result};
use crate::shape::{self, AxisSpec, Batch, Dim};
use crate::sys::inspect::inspect;

/// What a request does with the rows of a batch.
#[derive(Clone, Copy)]
pub(crate) enum Cut<'a> {
    /// Keeps them all.
    Whole,
    /// Keeps one shard's.
    Shard(&'a Shard<'a>),
    /// Leaves them for a gather to join, which then checks the shapes.
    Joining,
}

/// Picks one shard's rows, given where a field is and how many it has. The place is in a list only
/// if no type says that the first axis counts the rows.
pub(crate) type Shard<'a> = dyn Fn(&Path<'_>, usize) -> Result<Range<usize>> + 'a;

impl Cut<'_> {
    /// A handle on the part of `leaf` that becomes a leaf of type `spec`.
    #[inline]
    pub(super) fn apply(
        self,
        leaf: LeafRef<'_>,
        spec: &Spec,
        at: &Path<'_>,
    ) -> Result<tch::Tensor> {
        let part = match self {
            Self::Joining => return Ok(leaf.tch.shallow_clone()),
            Self::Shard(shard) if let Some(axis) = batch_axis(leaf, spec.axes, at)? => {
                let typed = leaf.spec.axes.is_some_and(|axes| {
                    axes[axis] == Batch::SPEC
                        || spec.axes != Some(axes) && at.batching != Batching::Bare
                });
                let rows = shard(
                    &if typed { at.unlisted() } else { *at },
                    inspect(leaf.tch)?.sizes()[axis] as usize,
                )?;
                let part = leaf.tch.f_narrow(axis as i64, rows.start as i64, rows.len() as i64)?;
                match spec.role {
                    Role::Parameter => {
                        part.f_detach()?.f_set_requires_grad(leaf.tch.requires_grad())?
                    }
                    _ => part,
                }
            }
            _ if spec.axes == leaf.spec.axes => return Ok(leaf.tch.shallow_clone()),
            _ => leaf.tch.shallow_clone(),
        };
        spec.check_shape(&part)?;
        Ok(part)
    }
}

impl Spec {
    /// Refuses a tensor whose shape a leaf of this type cannot have.
    pub(crate) fn check_shape(&self, tensor: &tch::Tensor) -> Result<()> {
        let facts = inspect(tensor)?;
        if shape::admits(self.axes, facts.sizes()) {
            return Ok(());
        }
        let (expected, found) = (shape::describe(self.axes), facts.sizes());
        let message = format!(
            "it would have shape {found:?}, but its type says {expected}: an axis that changes must be \
             `Batch`, `Dyn` or a parameter marked `#[typetorch(batch)]`"
        );
        Err(Error::new(ErrorKind::Shape, message))
    }
}

/// The axis along which `leaf` is split or joined, or `None` if every shard has all of it.
///
/// `other` is its shape on the other side of the scatter or gather: a static batch shows as the
/// axis where the two differ.
pub(crate) fn batch_axis(
    leaf: LeafRef<'_>,
    other: Option<&[AxisSpec]>,
    at: &Path<'_>,
) -> Result<Option<usize>> {
    let facts = inspect(leaf.tch)?;
    if at.is_whole() || !facts.defined() {
        return Ok(None);
    }
    let (axes, other) = (leaf.spec.axes.unwrap_or_default(), other.unwrap_or_default());
    let mut batch = (0..axes.len())
        .filter(|&i| axes[i] == Batch::SPEC || other.get(i).is_some_and(|&o| o != axes[i]));
    let refuse = |message: &str| Err(Error::new(ErrorKind::Shape, message));
    match (batch.next(), batch.next()) {
        (Some(_), Some(_)) => {
            return refuse("it has two batch axes, so no shard can be cut from it");
        }
        (Some(axis), None) => return Ok(Some(axis)),
        _ => {}
    }
    let dynamic = leaf.spec.axes.is_none()
        || axes.iter().any(|axis| axis.size.is_none() && axis.name.is_none());
    let scalar = facts.sizes().is_empty();
    match at.batching {
        Batching::Split if scalar => {
            refuse("a scalar has no rows to split: mark the field `#[typetorch(copy)]`")
        }
        Batching::Bare | Batching::Split => Ok((!scalar).then_some(0)),
        _ if dynamic => refuse(
            "its type does not say whether it has a row for each item of the batch: give it a `Batch` axis, \
             or mark the field `#[typetorch(split)]` or `#[typetorch(copy)]`",
        ),
        _ => Ok(None),
    }
}

/// Plain data with one item for each row of a batch, such as a `Vec<String>`.
pub trait Rows: Any {
    /// How many rows there are, unless the data is absent.
    fn count(&self) -> Option<usize>;

    /// Moves the rows of `other`, which has the same type, to the end.
    fn append(&mut self, other: &mut dyn Rows);

    /// A copy of some rows.
    fn select(&self, rows: Range<usize>) -> Self
    where
        Self: Sized;
}

macro_rules! lists {
    ($($list:ident)*) => {$(
        // Tensors are never `Sync`, so a list of them is split tensor by tensor instead.
        impl<T: Clone + Sync + 'static> Rows for $list<T> {
            fn count(&self) -> Option<usize> {
                Some(self.len())
            }

            fn append(&mut self, other: &mut dyn Rows) {
                if let Some(other) = (other as &mut dyn Any).downcast_mut() {
                    $list::append(self, other);
                }
            }

            fn select(&self, rows: Range<usize>) -> Self {
                rows.map(|row| self[row].clone()).collect()
            }
        }
    )*};
}
lists!(Vec VecDeque);

impl<T: Clone + Sync + 'static> Rows for Box<[T]> {
    fn count(&self) -> Option<usize> {
        Some(self.len())
    }

    fn append(&mut self, other: &mut dyn Rows) {
        if let Some(other) = (other as &mut dyn Any).downcast_mut::<Self>() {
            *self = [&**self, other].concat().into();
        }
    }

    fn select(&self, rows: Range<usize>) -> Self {
        self[rows].into()
    }
}

impl<T: Rows> Rows for Option<T> {
    fn count(&self) -> Option<usize> {
        self.as_ref()?.count()
    }

    fn append(&mut self, other: &mut dyn Rows) {
        if let (Some(rows), Some(Some(other))) =
            (self, (other as &mut dyn Any).downcast_mut::<Self>())
        {
            rows.append(other);
        }
    }

    fn select(&self, rows: Range<usize>) -> Self {
        self.as_ref().map(|all| all.select(rows))
    }
}
