//! A model whose stages have dropout, running statistics, a tie, a mask, and a struct for a result.

use typetorch::Result;
use typetorch::nn::{BatchNorm2d, Dropout, Linear};
use typetorch::prelude::*;

pub type Rows<D, T> = Tensor<(Batch, Const<4>), T, D>;

#[derive(ToDevice, Parameters)]
pub struct Block<D: Device, T: Float> {
    pub linear: Linear<4, 4, D, T>,
    pub norm: BatchNorm2d<4, D, T>,
    pub dropout: Dropout,
    pub unused: Parameter<S1<1>, T, D>,
}

#[derive(ToDevice)]
pub struct Output<D: Device, T: Float> {
    pub rows: Rows<D, T>,
    pub penalties: Vec<Tensor<(), T, D>>,
    pub largest: Tensor<(Batch,), i64, D>,
    pub note: String,
}

impl<D: Device, T: Float> Block<D, T> {
    pub fn new(device: D) -> Self {
        let unused = Parameter::normal(1.0, device);
        Self {
            linear: Linear::new(device),
            norm: BatchNorm2d::new(device),
            dropout: Dropout::new(0.3),
            unused,
        }
    }

    pub fn forward(&self, x: &Rows<D, T>, mask: Option<&Rows<D, bool>>) -> Output<D, T> {
        let images = self.linear.forward(x).reshape(to![Batch, 4, 1, 1]);
        let mut y = self.dropout.forward(&self.norm.forward(&images).reshape(to![Batch, 4]).tanh());
        y = mask.map_or_else(|| &y * y.rand_like(), |mask| &y * mask);
        let (penalties, largest) = (vec![y.square().mean(), x.sum()], y.argmax_dim(Last));
        Output { rows: x + y, penalties, largest, note: "done".into() }
    }
}

#[derive(ToDevice, Parameters)]
pub struct Net<D: Device, T: Float = f64> {
    pub first: Linear<4, 4, D, T>,
    pub blocks: Vec<Stage<Block<D, T>>>,
}

impl<D: Device, T: Float> Net<D, T> {
    pub fn new(device: D) -> Self {
        let (first, mut blocks) = (Linear::new(device), [(); 3].map(|()| Block::new(device)));
        blocks[2].linear.weight = blocks[0].linear.weight.tied();
        Self { first, blocks: blocks.map(Stage::new).into() }
    }

    pub fn loss(&self, x: &Rows<D, T>) -> Result<Tensor<(), T, D>> {
        let (mask, mut x, mut total) = (x.gt(-1.0), self.first.forward(x), x.sum());
        // The first block runs twice.
        for (index, block) in self.blocks.iter().chain(&self.blocks[..1]).enumerate() {
            let mask = (index % 2 == 0).then_some(&mask);
            let output = block.run((&x, mask), |block, (x, mask)| block.forward(x, mask))?;
            assert_eq!((&*output.note, output.largest.numel()), ("done", x.size(Batch)));
            (x, total) = (output.rows, total + &output.penalties[0]);
        }
        Ok(total + x.square().mean())
    }
}

pub fn rows<D: Device, T: Float>(count: usize, device: D) -> Rows<D, T> {
    let values = Tensor::<(Batch,), f64, _>::arange_over(0..4 * count as i64, Cpu).square().sin();
    values.reshape_sized([count, 4]).unwrap().cast::<T>().to_device(device).unwrap()
}

/// Each gradient and each buffer, by path.
pub fn state(model: &impl Parameters) -> Vec<(String, Vec<f64>)> {
    let gradients =
        model.named_parameters().into_iter().filter_map(|(path, p)| Some((path, p.grad()?)));
    let all = gradients.chain(model.named_buffers());
    all.map(|(path, tensor)| (path, tensor.cast::<f64>().to_vec())).collect()
}

#[track_caller]
pub fn assert_close(found: &[(String, Vec<f64>)], expected: &[(String, Vec<f64>)], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    for ((path, found), (other, expected)) in found.iter().zip(expected) {
        let is_close =
            found.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance * (1.0 + b.abs()));
        assert!(path == other && is_close, "{path}: {found:?}\n{other}: {expected:?}");
    }
}
