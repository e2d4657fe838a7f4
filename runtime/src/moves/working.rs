//! Working copies: a value on another device or in another dtype, whose gradients flow back.

use std::{marker::PhantomData, ops::Deref};

use super::loan::Loan;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::Result;
use crate::shape::Shape;
use crate::tensor::{Parameter, Tensor};
use crate::transfer::{Copying, Request, transfer};
use crate::tree::{Moves, Rebuild, Tree};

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
/// When it is dropped, if a forward pass has added or reshaped a buffer that is not transient, or has
/// written a weight through raw tch.
#[must_use]
pub struct WorkingCopy<'a, M: Tree<Moves>> {
    /// Declared first, so that it is dropped before the storages that it protects.
    loan: Loan,
    copy: M,
    original: PhantomData<&'a ()>,
}

impl<'a, M: Tree<Moves>> WorkingCopy<'a, M> {
    pub(super) fn of<A: Tree<Moves>>(source: &'a A, request: Request<'_>) -> Result<Self>
    where
        M: Rebuild<A>,
    {
        let request = Request { copying: Copying::ButCaches, detached: true, ..request };
        let mut copy: M = transfer(source, request)?;
        Ok(Self { loan: Loan::begin(source, &mut copy)?, copy, original: PhantomData })
    }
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
            self.loan.end(&self.copy).expect("cannot return a working copy's buffers");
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
