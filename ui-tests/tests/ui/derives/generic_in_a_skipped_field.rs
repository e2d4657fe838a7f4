use typetorch::prelude::*;

#[derive(ToDevice, Replicate, Parameters)]
struct Model<F> {
    inner: F,
    #[typetorch(skip)]
    spare: Option<F>,
}

fn main() {}
