use typetorch::prelude::*;

fn named(x: &Tensor<shape![Batch, 50257, 768], f32, Cpu>) {
    let _ = x.reshape(to![Batch, 38597375]);
}

fn generic_device<T: Float, D: Device>(x: &Tensor<S2<2, 3>, T, D>) {
    let _ = x.reshape(to![7]);
}

fn run_time_axis(x: &Tensor<S2<2, 5>, f32, Cpu>) {
    let _ = x.reshape(to![Dyn, 4]);
}

fn main() {}
