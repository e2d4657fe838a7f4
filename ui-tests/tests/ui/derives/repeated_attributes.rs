use typetorch::prelude::*;

#[derive(ToDevice, Replicate, Parameters)]
struct Model<#[typetorch(device, fixed)] D: Device> {
    #[typetorch(skip, skip)]
    twice: f32,
    #[typetorch(rename = "a")]
    #[typetorch(rename = "b")]
    renamed: Tensor<(), f32, D>,
    #[typetorch(skip, rename = "c")]
    skipped: f32,
    #[typetorch(split, copy)]
    both: Tensor,
}

fn main() {}
