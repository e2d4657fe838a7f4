use typetorch::prelude::*;

fn add(x: &Tensor<shape![Batch, 784], f32, Cpu>, bias: &Parameter<S1<50257>, f32, Cpu>) {
    let _ = x + bias;
}

fn leading_axis(x: Tensor<S3<3072, 5, 2>, f32, Cpu>, y: Tensor<S3<768, 5, 2>, f32, Cpu>) {
    let _ = x * y;
}

fn compare(x: &Tensor<S1<3>, i64, Cpu>, y: &Tensor<S1<4>, i64, Cpu>) {
    let _ = x.lt(y);
}

fn named(x: &Tensor<shape![Batch, 10], f32, Cpu>, y: &Tensor<S2<10, 10>, f32, Cpu>) {
    let _ = x - y;
}

fn main() {}
