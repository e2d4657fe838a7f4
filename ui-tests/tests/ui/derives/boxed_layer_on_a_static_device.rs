use typetorch::prelude::*;

#[derive(ToDevice, Replicate, Parameters)]
struct Head<D: Device> {
    weight: Parameter<S2<784, 10>, f32, D>,
}

#[typetorch::boxed]
trait Layer {}

impl Layer for Head<Cpu> {}

fn main() {}
