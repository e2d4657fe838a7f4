use typetorch::prelude::*;

#[derive(Axis)]
struct Seq;

#[derive(Axis)]
struct Rgb(f32, f32, f32);

fn by_name(x: &Tensor<shape![Batch, 784], f32, Cpu>) {
    let _ = x.sum_dim(Seq);
}

fn by_type(x: &Tensor<shape![Batch, 3], f32, Cpu>) {
    let _ = x.select(axis::<Rgb>(), 0);
}

fn by_position(x: &Tensor<S2<2, 3>, f32, Cpu>) {
    let _ = x.softmax(At::<2>);
}

fn main() {}
