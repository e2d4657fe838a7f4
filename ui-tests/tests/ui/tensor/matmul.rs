use typetorch::prelude::*;

fn inner(x: &Tensor<shape![Batch, 3072], f32, Cpu>, w: &Parameter<S2<768, 50257>, f32, Cpu>) {
    let _ = x.matmul(w);
}

fn vector(x: &Tensor<S2<2, 3>, f32, Cpu>, v: &Tensor<S1<4>, f32, Cpu>) {
    let _ = x.matmul(v);
}

fn stacks(x: &Tensor<S3<7, 2, 3>, f32, Cpu>, y: &Tensor<S3<5, 3, 4>, f32, Cpu>) {
    let _ = x.matmul(y);
}

fn layer(x: &Tensor<shape![Batch, 784], f32, Cpu>, w: &Tensor<S2<10, 768>, f32, Cpu>) {
    let _ = x.linear(w, None);
}

fn main() {}
