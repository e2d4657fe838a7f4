use typetorch::prelude::*;

#[derive(ToDevice, Replicate, Parameters)]
#[typetorch(crate)]
struct Model {
    #[typetorch(skp)]
    unknown: std::fs::File,
    #[typetorch]
    bare: f32,
    #[typetorch(rename)]
    no_value: f32,
    #[typetorch(rename = weight)]
    not_a_string: f32,
    #[typetorch(rename = "")]
    empty: f32,
    #[typetorch(rename = "bare")]
    taken: f32,
    #[typetorch(skip = true)]
    with_value: f32,
    #[typetorch(unchecked)]
    alone: f32,
    #[typetorch("skip")]
    quoted: f32,
}

#[derive(ToDevice)]
#[typetorch(leaf)]
struct Typed<D: Device>(D);

#[derive(ToDevice, Replicate, Parameters)]
#[typetorch(leaf)]
struct NoImpl;

fn main() {}
