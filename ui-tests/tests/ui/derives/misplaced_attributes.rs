use typetorch::prelude::*;

#[derive(ToDevice, Replicate, Parameters)]
#[typetorch(skip)]
enum Model<#[typetorch(rename = "d")] D: Device, #[typetorch(fixed)] const N: usize> {
    #[typetorch(rename = "a")]
    First(#[typetorch(crate = typetorch)] f32),
    Second(#[typetorch(device)] Tensor<(), f32, D>),
}

#[typetorch::boxed]
struct NotATrait;

fn main() {}
