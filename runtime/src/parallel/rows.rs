//! Which axis of a tensor counts the rows of a batch.

use crate::error::{Error, ErrorKind, Result};
use crate::shape::{AxisSpec, Batch, Dim};
use crate::sys::inspect::inspect;
use crate::tree::{Batching, LeafRef, Path};

/// The axis along which `leaf` is split or joined, or `None` if every shard has all of it.
///
/// `other` is its shape on the other side of the scatter or gather: a static batch shows as the
/// axis where the two differ.
pub(super) fn batch_axis(
    leaf: LeafRef<'_>,
    other: Option<&[AxisSpec]>,
    at: &Path<'_>,
) -> Result<Option<usize>> {
    let meta = inspect(leaf.tch)?;
    if at.is_whole() || !meta.defined() {
        return Ok(None);
    }
    let (axes, other) = (leaf.declared.axes.unwrap_or_default(), other.unwrap_or_default());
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
    let dynamic = leaf.declared.axes.is_none()
        || axes.iter().any(|axis| axis.size.is_none() && axis.name.is_none());
    let scalar = meta.sizes().is_empty();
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
