use typetorch::prelude::*;

#[derive(Axis)]
enum Colour {
    Red = 4,
}

#[derive(Axis)]
struct Window<const N: usize>([f32; N]);

#[derive(Axis)]
#[typetorch(skip)]
struct Seq;

#[derive(Axis)]
struct Labelled {
    score: f32,
    label: String,
}

fn main() {}
