//! Small models and probes that these tests share.

use typetorch::prelude::*;
use typetorch::tch::Kind;

pub type Vector<D, T = f32> = Parameter<S1<3>, T, D>;

pub fn vector<D: Device>(device: D) -> Vector<D> {
    Parameter::new(Tensor::randn(device))
}

pub fn raw(sizes: &[i64]) -> tch::Tensor {
    tch::Tensor::randn(sizes, (Kind::Float, tch::Device::Cpu))
}

#[derive(Debug, ToDevice, Replicate, Parameters)]
pub struct Head<D: Device, T: Float = f32> {
    pub weight: Parameter<S2<3, 2>, T, D>,
    pub bias: Parameter<S1<2>, T, D>,
    pub steps: Tensor<(), i64, D>,
    pub dropout: f64,
}

impl<D: Device> Head<D> {
    pub fn new(device: D) -> Self {
        Self {
            weight: Parameter::new(Tensor::randn(device)),
            bias: Parameter::new(Tensor::randn(device)),
            steps: Tensor::ones(device),
            dropout: 0.1,
        }
    }
}

impl<D: Device, T: Float> Head<D, T> {
    pub fn forward<B: Dim>(&self, x: &Tensor<shape![B, 3], T, D>) -> Tensor<shape![B, 2], T, D> {
        x.matmul(&self.weight) + &self.bias
    }

    pub fn backward(&self) {
        self.forward(&Tensor::<S2<4, 3>, T, D>::ones(self.weight.device())).sum().backward();
    }
}

#[derive(Debug, ToDevice, Replicate, Parameters)]
pub struct Pipe<A: Device, B: Device> {
    pub first: Head<A>,
    pub second: Head<B>,
}

pub fn names(model: &impl Parameters) -> Vec<String> {
    model.named_parameters().into_iter().map(|(name, _)| name).collect()
}

/// The elements, from any device and dtype.
pub fn values(tensor: &tch::Tensor) -> Vec<f64> {
    Vec::try_from(tensor.detach().to_device(tch::Device::Cpu).to_kind(Kind::Double).reshape(-1))
        .unwrap()
}

/// Adds `amount` to each element in place, as a training step would.
pub fn nudge(tensor: &tch::Tensor, amount: f64) {
    let _ = tensor.detach().g_add_scalar_(amount);
}

/// Whether two handles are on one autograd leaf.
pub fn is_one_parameter(a: &tch::Tensor, b: &tch::Tensor) -> bool {
    let was = a.requires_grad();
    let followed = a.set_requires_grad(!was).requires_grad() == b.requires_grad();
    a.set_requires_grad(was).requires_grad() == b.requires_grad() && followed
}
