use typetorch::prelude::*;

type Rows<D> = Tensor<shape![Batch], f32, D>;

fn from_outside(parallel: &mut DataParallel<()>, batch: &Rows<Cpu>) {
    let _ = parallel.infer(batch, |_, _, x| Ok(x + &Rows::ones_sized([1], Cpu)));
}

fn main() {}
