//! A model with one of each kind of tensor.

use typetorch::nn::{BatchNorm2d, Dropout, Linear};
use typetorch::prelude::*;
use typetorch::{Error, ErrorKind};

#[derive(Debug, ToDevice, Replicate, Parameters)]
pub struct Net<D: Device, T: Float = f32> {
    pub body: Linear<2, 2, D, T>,
    pub norm: BatchNorm2d<2, D, T>,
    pub dropout: Dropout,
    pub head: Linear<2, 2, D, T>,
    pub transposed: Tensor<S2<2, 2>, T, D>,
    #[typetorch(transient)]
    pub cache: Tensor<S1<1>, T, D>,
}

/// Its head is tied to its body, and all its parameters are `value`.
pub fn net<D: Device>(value: f64, device: D) -> Net<D> {
    let (body, mut head) = (Linear::new(device), Linear::new(device));
    head.weight = body.weight.tied();
    let (norm, dropout, cache) =
        (BatchNorm2d::new(device), Dropout::new(0.0), Tensor::ones(device));
    let mut net = Net { transposed: body.weight.t(), body, norm, dropout, head, cache };
    net.map_parameters(|_, parameter| parameter.zeros_like() + value).unwrap();
    net
}

pub fn values(tensor: &tch::Tensor) -> Vec<f64> {
    tensor.detach().flatten(0, -1).to_device(tch::Device::Cpu).try_into().unwrap()
}

/// The first element of each tensor.
pub fn firsts(model: &impl Parameters) -> Vec<f64> {
    model.tensor_table().unwrap().iter().map(|row| values(row.tensor().as_tch())[0]).collect()
}

/// The path of each tensor, with its tie and the weight that it is a view of.
pub fn structure(model: &impl Parameters) -> Vec<(String, Option<usize>, Option<usize>)> {
    let rows = model.tensor_table().unwrap();
    rows.iter().map(|row| (row.path().into(), row.tied_to(), row.view_of())).collect()
}

#[track_caller]
pub fn refused<T>(result: Result<T, Error>, kind: ErrorKind, path: &str) -> Error {
    let error = result.err().expect("it is refused");
    assert_eq!((error.kind(), error.path().unwrap_or_default()), (kind, path), "{error}");
    error
}
