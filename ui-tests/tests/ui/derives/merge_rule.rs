use typetorch::prelude::*;

#[derive(ToDevice)]
struct Counts<D: Device> {
    #[typetorch(merge = "total")]
    seen: Tensor<S1<3>, i64, D>,
}

fn main() {}
