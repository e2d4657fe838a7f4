use typetorch::prelude::*;

fn product(x: &Tensor<S2<2, 2>, f32, Cuda<1>>, w: &Parameter<S2<2, 2>, f32, Cuda<0>>) -> f32 {
    let y = x.matmul(w) + 1.0;
    y.sum().item()
}

fn main() {}
