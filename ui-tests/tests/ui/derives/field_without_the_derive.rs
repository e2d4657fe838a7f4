use typetorch::prelude::*;

struct Attention<D: Device>(Parameter<S1<3>, f32, D>);

#[derive(ToDevice)]
struct OnlyMoves;

#[derive(ToDevice, Replicate, Parameters)]
struct Block<D: Device> {
    attention: Attention<D>,
    shared: std::sync::Arc<std::sync::Mutex<Tensor>>,
    half_derived: OnlyMoves,
}

fn main() {}
