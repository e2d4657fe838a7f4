use typetorch::prelude::*;

#[derive(ToDevice, Replicate, Parameters)]
union Bits {
    float: f32,
    integer: u32,
}

#[derive(ToDevice, Replicate, Parameters)]
struct Model(Bits);

fn main() {}
