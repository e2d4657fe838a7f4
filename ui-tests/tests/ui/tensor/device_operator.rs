use typetorch::prelude::*;

fn add(x: &Tensor<S1<2>, f32, Cpu>, y: &Parameter<S1<2>, f32, Cuda<0>>) -> Tensor<S1<2>, f32, Cpu> {
    (x + y).relu()
}

fn main() {}
