use typetorch::prelude::*;

struct Cache {
    keys: Vec<Option<Box<Tensor>>>,
}

#[derive(ToDevice, Replicate, Parameters)]
struct Model {
    #[typetorch(skip)]
    cache: Cache,
    #[typetorch(skip)]
    raw: tch::Tensor,
    #[typetorch(skip)]
    log: std::fs::File,
}

fn main() {}
