//! Moving a part of a model.

use std::collections::BTreeMap;

use crate::device::{AnyDevice, Device};
use crate::error::Result;
use crate::tensor::{Parameter, Tensor};
use crate::transfer::{Copying, Request, transfer};
use crate::tree::{Part, Tree, repeated_path, table};
use crate::{Replicate, ToDevice};

/// A parameter or a buffer whose shape, dtype and device are known at run time.
#[derive(Debug, ToDevice, Replicate, crate::derives::Parameters)]
pub enum AnyLeaf {
    /// A parameter, trainable or frozen.
    Parameter(#[typetorch(flatten)] Parameter),
    /// A buffer.
    Buffer(#[typetorch(flatten)] Tensor),
}

impl<R: Tree> Part<R> {
    /// An independent copy on `device` of the part's parameters and buffers, by path.
    ///
    /// It is a tree with the part's paths and ties, so it can be cast, saved, or written back with
    /// [`lerp_towards`](crate::Parameters::lerp_towards).
    pub fn to_device(&self, device: impl Device) -> Result<BTreeMap<String, AnyLeaf>> {
        let mut leaves = BTreeMap::new();
        for row in table(self)?.iter().filter(|row| row.is_saved()) {
            let tensor = row.value();
            let leaf = if row.parameter {
                AnyLeaf::Parameter(Parameter { tensor })
            } else {
                AnyLeaf::Buffer(tensor)
            };
            if leaves.insert(row.path.clone(), leaf).is_some() {
                return Err(repeated_path(&row.path));
            }
        }
        leaves.to_device(device)
    }
}

impl<M: ToDevice<On<AnyDevice> = M>> Part<&mut M> {
    /// Moves the part to `device`, in the model, whose type must leave its devices to run time. If
    /// that fails, nothing changes.
    pub fn move_to(self, device: impl Device) -> Result<()> {
        let request = Request {
            only: Some(&self.selection),
            ..Request::to(device.to_any(), Copying::IfNeeded)
        };
        *self.whole = transfer(self.whole, request)?;
        Ok(())
    }
}
