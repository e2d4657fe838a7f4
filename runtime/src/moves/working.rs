//! Working copies: a value on another device or in another dtype, whose gradients flow back.

use std::{marker::PhantomData, ops::Deref, sync::Arc};

use rustc_hash::FxHashSet;

use super::link::link_to_originals;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Result};
use crate::shape::Shape;
use crate::sys::{autograd::recording, read_only::ReadOnly};
use crate::tensor::{Parameter, Tensor};
use crate::transfer::{Copying, Request, assign, host_values, transfer};
use crate::tree::{Moves, Rebuild, TensorEntry, Tree, replace_tensors, table};

/// A model on another device or in another dtype, for forward passes. It dereferences to that model.
///
/// Gradients flow back to the original, which is the one to step. What a forward pass writes to a
/// buffer, such as running statistics, goes back when this is dropped. Transient fields and plain data
/// are the copy's own. It borrows the original, so it cannot outlast a step and go stale.
///
/// ```
/// use typetorch::{nn::Linear, optim::Sgd, prelude::*};
///
/// let mut model = Linear::<4, 2, Cpu>::new(Cpu);
/// let mut optimizer = Sgd::new(&model, 0.1)?;
/// let x = Tensor::<S2<8, 4>, bf16, _>::randn(Cpu);
/// let loss = model.cast::<bf16>()?.forward(&x).cast::<f32>().square().mean();
/// loss.backward();
/// optimizer.step(&mut model)?; // f32 weights, bf16 arithmetic
/// # Ok::<(), typetorch::Error>(())
/// ```
///
/// # Panics
/// When it is dropped, if a forward pass has added or reshaped a buffer that is not transient.
#[must_use]
pub struct WorkingCopy<'a, M: Tree<Moves>> {
    /// Declared first, so that it is dropped before the storages that it protects.
    _read_only: ReadOnly,
    copy: M,
    /// The original's tensors, but for the transient ones.
    originals: Vec<TensorEntry>,
    /// Host snapshots of the copy's [writable](is_writable) tensors, to find what has changed.
    first_values: Vec<tch::Tensor>,
    original: PhantomData<&'a ()>,
}

const READ_ONLY: &str =
    "it is a weight of a working copy, so a write would be lost: write the original";

impl<'a, M: Tree<Moves>> WorkingCopy<'a, M> {
    pub(super) fn of<A: Tree<Moves>>(source: &'a A, request: Request<'_>) -> Result<Self>
    where
        M: Rebuild<A>,
    {
        let mut copy: M =
            transfer(source, Request { copying: Copying::IfNeeded, detached: true, ..request })?;
        let (mut originals, mut copies) = (table(source)?, table(&copy)?);
        replace_tensors(&mut copy, &link_to_originals(&originals, &copies)?)?;
        originals.retain(|row| !row.transient);
        copies.retain(|row| !row.transient);

        let mut constant = FxHashSet::default();
        for (original, copy) in
            originals.iter().zip(&copies).filter(|(row, _)| row.parameter && !row.in_cell)
        {
            let (old, new) = (original.meta()?.storage, copy.meta()?.storage);
            constant.extend((old != new).then_some(new));
        }
        let first_values = writable_values(&originals, &copies)?;
        let _read_only = ReadOnly::new(Arc::new(constant), READ_ONLY);
        Ok(Self { _read_only, copy, originals, first_values, original: PhantomData })
    }

    /// Gives the original's buffers the elements that have changed in the copy's.
    fn write_back(&self) -> Result<()> {
        let mut copies = table(&self.copy)?;
        copies.retain(|row| !row.transient);
        let alike = |(a, b): (&TensorEntry, &TensorEntry)| {
            a.path == b.path && (!a.in_cell || a.tensor.size() == b.tensor.size())
        };
        if copies.len() != self.originals.len() || !self.originals.iter().zip(&copies).all(alike) {
            let message = "a forward pass added, removed or reshaped a buffer: mark a cache `#[typetorch(transient)]`";
            return Err(Error::new(ErrorKind::Shape, message));
        }
        let values = self.first_values.iter().zip(writable_values(&self.originals, &copies)?);
        let pairs = self.originals.iter().zip(&copies).filter(|(row, _)| is_writable(row));
        for ((original, copy), (before, after)) in pairs.zip(values) {
            if original.meta()?.id != copy.meta()?.id && !after.f_equal(before)? {
                let old = original.tensor.f_detach()?.f_to(tch::Device::Cpu)?;
                let new = after
                    .f_to_kind(old.f_kind()?)?
                    .f_where_self(&after.f_ne_tensor(before)?, &old)?;
                assign(&original.tensor, &new).map_err(|error| error.at(&copy.path))?;
            }
        }
        Ok(())
    }
}

/// Whether a forward pass, which has only `&`, may write the tensor of this row of the original.
fn is_writable(row: &TensorEntry) -> bool {
    let is_buffer = !row.parameter && !row.tensor.requires_grad();
    let is_dense = || row.meta().is_ok_and(|meta| meta.strided);
    row.first_saved && (is_buffer || row.in_cell) && is_dense()
}

/// Host copies of the `copies` whose originals are [writable](is_writable).
fn writable_values(originals: &[TensorEntry], copies: &[TensorEntry]) -> Result<Vec<tch::Tensor>> {
    let writable = originals.iter().zip(copies).filter(|(row, _)| is_writable(row));
    host_values(writable.map(|(_, copy)| &*copy.tensor), Copying::Always)
}

impl<M: Tree<Moves>> Deref for WorkingCopy<'_, M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.copy
    }
}

impl<M: Tree<Moves>> Drop for WorkingCopy<'_, M> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            recording(false, || self.write_back()).expect("cannot return a working copy's buffers");
        }
    }
}

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// This value on `device`, for a forward pass: its gradient flows back here, as that of PyTorch's
    /// `weight.to(device)` does. Nothing is copied if it is there already.
    pub fn value_on<E: Device>(&self, device: E) -> Result<Tensor<S, T, E>> {
        transfer(self, Request::to(device, Copying::IfNeeded))
    }
}

impl<S: Shape, T: DType, D: Device> Parameter<S, T, D> {
    /// As [`Tensor::value_on`]. `to_device` makes a new parameter instead, which keeps its gradient
    /// to itself.
    pub fn value_on<E: Device>(&self, device: E) -> Result<Tensor<S, T, E>> {
        self.tensor.value_on(device)
    }
}
