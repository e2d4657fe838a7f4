use typetorch::prelude::*;

#[derive(Axis)]
struct Rgb(f32, f32, f32);

fn wrong_length(x: &Tensor<shape![Batch, 4], f32, Cpu>) {
    let _ = x.relabel::<shape![Batch, Rgb]>();
}

fn squeeze(x: &Tensor<S2<2, 3>, f32, Cpu>) {
    let _ = x.squeeze(Last);
}

fn unsized_constructor() {
    let _ = Tensor::<shape![Batch, 784], f32, Cpu>::zeros(Cpu);
}

fn main() {}
