use typetorch::prelude::*;

fn main() {
    let _ = Tensor::<S1<3>, f64, _>::zeros(Mps);
}
