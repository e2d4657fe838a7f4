use std::sync::Arc;

use typetorch::prelude::*;

#[derive(ToDevice, Parameters)]
struct Config {
    width: usize,
}

#[derive(ToDevice, Parameters)]
struct Block {
    config: Arc<Config>,
    others: Vec<Arc<Config>>,
    #[typetorch(skip)]
    fixed: Arc<Config>,
}

fn main() {}
