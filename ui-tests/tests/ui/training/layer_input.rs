use typetorch::nn::Linear;
use typetorch::prelude::*;

fn wrong_device(layer: &Linear<4, 2, Cuda<0>>, x: &Tensor<S2<8, 4>, f32, Cpu>) {
    let _ = layer.forward(x);
}

fn wrong_width(layer: &Linear<4, 2, Cpu>, x: &Tensor<S2<8, 5>, f32, Cpu>) {
    let _ = layer.forward(x);
}

fn main() {}
