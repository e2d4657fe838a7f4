use typetorch::prelude::*;

fn two_stages<A: Device, B: Device>(x: Tensor<S1<2>, f32, A>, y: Tensor<S1<2>, f32, B>) {
    let _ = x / y;
}

fn logical(x: &Tensor<S1<2>, f32, CpuN<1>>, y: &Tensor<S1<2>, f32, CpuN<2>>) {
    let _ = x.mse_loss(y);
}

fn main() {}
