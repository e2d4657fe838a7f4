use typetorch::prelude::*;

fn square(x: &Tensor<S2<2, 2>, i64, Cuda<0>>) {
    let _ = x.matmul(x);
}

fn main() {}
