//! A tensor to copy, and an error that names leaves by their positions.

use tch::Kind;

use super::overlap::View;
use super::request::Destination;
use crate::dtype;
use crate::error::{Error, Result};
use crate::sys::inspect::{TensorMeta, inspect};
use crate::tree::Role;

/// A tensor to copy: a leaf of a value, or its gradient.
pub(super) struct Item<'a> {
    /// The position of the leaf.
    pub leaf: usize,
    pub tensor: &'a tch::Tensor,
    pub meta: TensorMeta<'a>,
    pub destination: Destination,
    /// Autograd records its copy, so that the gradient flows back through that.
    pub is_activation: bool,
    /// The item that this is a stored view of.
    pub view_of: Option<usize>,
}

impl<'a> Item<'a> {
    pub fn new(
        leaf: usize,
        tensor: &'a tch::Tensor,
        mut destination: Destination,
    ) -> Result<Self, LeafError> {
        let meta = inspect(tensor).map_err(|error| LeafError::at(leaf, error))?;
        destination.keep &= !(meta.hollow && destination.needs_values);
        let recorded = meta.computed || meta.trainable && destination.role == Role::Tensor;
        Ok(Self {
            leaf,
            tensor,
            meta,
            destination,
            is_activation: recorded && !destination.detached,
            view_of: None,
        })
    }

    pub fn target_kind(&self) -> Result<Kind> {
        self.destination.kind.map_or_else(|| self.meta.kind(), Ok)
    }

    /// Whether the copy can have a gradient of its own.
    pub fn takes_gradient(&self) -> bool {
        let Destination { detached, kind, .. } = self.destination;
        !self.is_activation && !detached && kind.is_none_or(dtype::has_gradients)
    }

    /// Whether the copy is an autograd leaf that requires a gradient.
    pub fn trainable(&self) -> bool {
        self.meta.trainable && self.takes_gradient()
    }

    pub fn view(&self) -> Result<View> {
        Ok(View::of(&self.meta, self.meta.kind()?.elt_size_in_bytes()))
    }

    /// Makes an error one about this item's leaf.
    pub fn blame(&self) -> impl Fn(Error) -> LeafError + use<> {
        let leaf = self.leaf;
        move |error| LeafError::at(leaf, error)
    }
}

/// An error, with the positions of the leaves that it is about. The caller knows their paths.
pub(super) struct LeafError {
    pub leaves: Vec<usize>,
    pub error: Error,
}

impl LeafError {
    pub fn at(leaf: usize, error: Error) -> Self {
        Self { leaves: vec![leaf], error }
    }
}

impl From<Error> for LeafError {
    fn from(error: Error) -> Self {
        Self { leaves: Vec::new(), error }
    }
}
