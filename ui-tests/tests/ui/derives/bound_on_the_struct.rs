use typetorch::prelude::*;

trait Layer {}

#[derive(ToDevice, Replicate, Parameters)]
struct Residual<F: Layer>(F);

impl<D: Device> Layer for Tensor<(), f32, D> {}

fn go(block: &Residual<Tensor<(), f32, Cpu>>) {
    let _ = block.to_device(Cuda::<0>).unwrap();
}

fn main() {}
