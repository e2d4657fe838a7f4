use typetorch::prelude::*;
use typetorch::tch::nn;

#[derive(ToDevice, Replicate, Parameters)]
struct Net {
    conv: nn::Conv2D,
    norms: Vec<nn::BatchNorm>,
    head: nn::Linear,
}

fn main() {}
