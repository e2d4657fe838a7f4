//! Using a parameter on a device that it does not live on.

use super::ToDevice;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::Result;
use crate::parameter::Parameter;
use crate::shape::Shape;
use crate::tensor::Tensor;

impl<S: Shape, T: DType, D: Device> Parameter<S, T, D> {
    /// This parameter's value on `device`, for a forward pass: its gradient flows back here, as
    /// that of PyTorch's `weight.to(device)` does. Nothing is copied if it is there already.
    ///
    /// `to_device` makes a new parameter instead, which keeps its gradient to itself.
    pub fn value_on<E: Device>(&self, device: E) -> Result<Tensor<S, T, E>> {
        Ok(self.tied().tensor.into_device(device)?)
    }
}
