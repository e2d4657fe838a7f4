use std::sync::Mutex;

use typetorch::prelude::*;

fn smuggle(parallel: &mut DataParallel<()>, batch: &Tensor<shape![Batch], f32, Cpu>) {
    let shared = Mutex::new(None);
    let _ = parallel.infer(batch, |_, _, x| {
        let other = shared.lock().unwrap().replace(x.detach());
        Ok(other.unwrap_or(x))
    });
}

fn main() {}
