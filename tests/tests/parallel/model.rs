//! The model and data that these tests share. They are in `f64`, so that results compare closely.

use typetorch::nn::Linear;
use typetorch::prelude::*;
use typetorch::{Failure, Replica};

#[derive(ToDevice, Parameters)]
pub struct Net<D: Device> {
    pub first: Linear<3, 3, D, f64>,
    /// Its weight is tied to the first's.
    pub second: Linear<3, 3, D, f64>,
}

#[derive(ToDevice)]
pub struct Data<D: Device> {
    pub x: Tensor<shape![Batch, 3], f64, D>,
    /// 1 for the rows that count in a masked loss.
    pub mask: Tensor<shape![Batch], f64, D>,
    pub scale: f64,
}

/// Values that depend on `seed` alone, whatever other tests draw meanwhile.
pub fn wave(seed: usize, count: usize) -> Vec<f64> {
    (0..count).map(|index| ((seed * 31 + index * index) as f64 * 0.37 + 1.0).sin()).collect()
}

pub fn net(seed: usize) -> Net<Cpu> {
    let mut net = Net { first: Linear::new(Cpu), second: Linear::new(Cpu) };
    net.second.weight = net.first.weight.tied();
    let fill = |path: &str, old: &Tensor| {
        Tensor::<AnyShape, f64, Cpu>::from_slice_sized(
            old.shape(),
            &wave(seed + path.len(), old.numel()),
            Cpu,
        )
        .unwrap()
        .erase()
    };
    net.map_parameters(fill).unwrap();
    net
}

pub fn data(seed: usize, rows: usize) -> Data<Cpu> {
    let mask: Vec<_> = wave(seed + 1, rows).iter().map(|&value| f64::from(value > 0.0)).collect();
    Data {
        x: Tensor::from_slice_sized([rows, 3], &wave(seed, rows * 3), Cpu).unwrap(),
        mask: Tensor::from_slice_sized([rows], &mask, Cpu).unwrap(),
        scale: 0.5,
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Reduction {
    Mean,
    Sum,
    Masked,
}

impl<D: Device> Net<D> {
    pub fn forward(
        &self,
        x: &Tensor<shape![Batch, 3], f64, D>,
    ) -> Tensor<shape![Batch, 3], f64, D> {
        self.second.forward(&self.first.forward(x).tanh())
    }

    /// The loss, and what it is a mean over.
    pub fn loss(
        &self,
        data: &Data<D>,
        reduction: Reduction,
    ) -> (Tensor<(), f64, D>, Option<usize>) {
        let error = self.forward(&data.x) - &data.x;
        let each = (&error * &error).sum_dim(Last) * data.scale;
        match reduction {
            Reduction::Mean => (each.mean(), Some(each.numel())),
            Reduction::Sum => (each.sum(), None),
            Reduction::Masked => {
                ((each * &data.mask).sum() / data.mask.sum(), Some(data.mask.sum().item() as usize))
            }
        }
    }
}

pub fn loss(
    reduction: Reduction,
) -> impl for<'id> Fn(Replica<'id>, &Net<Replica<'id>>, Data<Replica<'id>>) -> Result<Loss, Failure>
+ Sync
+ Copy {
    move |_, net, data| {
        assert!(data.mask.numel() > 0, "a replica ran without input");
        Ok(match net.loss(&data, reduction) {
            (loss, Some(items)) => Loss::mean(loss, items),
            (loss, None) => Loss::sum(loss),
        })
    }
}

/// Tells the compiler that `loss` is for any replica of `M` and `X`.
pub fn closure<M: ToDevice, X: ToDevice, F>(loss: F) -> F
where
    F: for<'id> Fn(
        Replica<'id>,
        &M::On<Replica<'id>>,
        X::On<Replica<'id>>,
    ) -> Result<Loss, Failure>,
{
    loss
}

pub fn cpus(count: usize) -> Vec<AnyDevice> {
    (0..count).map(AnyDevice::Cpu).collect()
}

fn flat(tensors: impl Iterator<Item = Tensor>) -> Vec<f64> {
    tensors.flat_map(|tensor| tensor.cast::<f64>().to_vec()).collect()
}

pub fn weights(model: &impl Parameters) -> Vec<f64> {
    flat(model.flatten_parameters().iter().map(|parameter| parameter.detach()))
}

pub fn gradients(model: &impl Parameters) -> Vec<f64> {
    flat(model.flatten_parameters().iter().filter_map(|parameter| parameter.grad()))
}

#[track_caller]
pub fn assert_close(a: &[f64], b: &[f64]) {
    assert!(
        a.len() == b.len() && a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-10),
        "{a:?}\n{b:?}"
    );
}
