use std::sync::{Arc, Mutex};

use typetorch::prelude::*;

#[derive(ToDevice, Parameters)]
struct Model {
    #[typetorch(skip)]
    cache: Arc<Mutex<Vec<Tensor>>>,
    #[typetorch(skip)]
    log: Arc<Mutex<Vec<String>>>,
}

fn main() {}
