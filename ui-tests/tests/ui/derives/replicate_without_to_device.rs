use typetorch::prelude::*;

#[derive(Replicate)]
struct Head<D: Device> {
    weight: Parameter<S1<3>, f32, D>,
}

fn main() {}
