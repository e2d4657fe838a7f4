//! The models of `reference.py`. Their forward passes are generic, and have no where-clause.

use typetorch::nn::{AdaptiveAvgPool2d, BatchNorm2d, Conv2d, Conv2dConfig, MaxPool2d};
use typetorch::nn::{Embedding, LayerNorm, Linear};
use typetorch::prelude::*;

use crate::reference::{file, input};

#[derive(ToDevice, Replicate, Parameters)]
pub struct Vision<D: Device, T: Float = f32> {
    pub stem: Conv2d<3, 4, D, T>,
    pub norm: BatchNorm2d<4, D, T>,
    pool: MaxPool2d,
    grouped: Conv2d<4, 6, D, T>,
    average: AdaptiveAvgPool2d<3, 2>,
    head: Linear<2, 5, D, T>,
}

pub type Images<B, T, D> = Tensor<shape![B, 3, Dyn, Dyn], T, D>;

impl<D: Device, T: Float> Vision<D, T> {
    pub fn new(device: D) -> Self {
        let grouped = Conv2dConfig::kernel(3).padding(2).dilation(2).groups(2);
        Self {
            stem: Conv2d::new(Conv2dConfig::kernel(3).stride(2).padding(1).without_bias(), device),
            norm: BatchNorm2d::new(device),
            pool: MaxPool2d::new(3).stride(2).padding(1),
            grouped: Conv2d::new(Conv2dConfig { kernel: [3, 2], ..grouped }, device),
            average: AdaptiveAvgPool2d,
            head: Linear::new(device),
        }
    }

    pub fn forward<B: Dim>(&self, x: &Images<B, T, D>) -> Tensor<shape![B, 6, 3, 5], T, D> {
        let x = self.pool.forward(&self.norm.forward(&self.stem.forward(x)).relu());
        self.head.forward(&self.average.forward(&self.grouped.forward(&x)))
    }
}

#[derive(ToDevice, Replicate, Parameters)]
pub struct Text<D: Device, T: Float = f32> {
    pub tokens: Embedding<11, 8, D, T>,
    pub hidden: Linear<8, 8, D, T>,
    pub norm: LayerNorm<8, D, T>,
    pub head: Linear<8, 11, D, T>,
}

impl<D: Device, T: Float> Text<D, T> {
    pub fn new(device: D) -> Self {
        let tokens = Embedding::new(device);
        let head = Linear { weight: tokens.weight.tied(), bias: None };
        Self { tokens, hidden: Linear::new(device), norm: LayerNorm::new(device), head }
    }

    /// With the weights that PyTorch starts from.
    pub fn like_pytorch(device: D) -> Self {
        let mut text = Self::new(device);
        text.load(file("text")).unwrap();
        text
    }

    pub fn forward<B: Dim>(
        &self,
        x: &Tensor<shape![B, 6], i64, D>,
    ) -> Tensor<shape![B, 6, 11], T, D> {
        let x = self.hidden.forward(&self.tokens.forward(x)).tanh();
        self.head.forward(&self.norm.forward(&x))
    }

    /// Replaces the gradients with those of the one batch.
    pub fn backward(&mut self) {
        let device = self.tokens.weight.device();
        let [x, y] =
            ["inputs", "targets"].map(|key| input::<S2<4, 6>, i64, D>("text-run", key, device));
        self.clear_gradients();
        self.forward(&x).cross_entropy(&y).backward();
    }

    pub fn train_for(&mut self, steps: usize, optimizer: &mut impl Optimizer) {
        for _ in 0..steps {
            self.backward();
            optimizer.step(self).unwrap();
        }
    }
}
