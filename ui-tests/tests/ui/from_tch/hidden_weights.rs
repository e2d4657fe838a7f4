use typetorch::interop::nn;
use typetorch::prelude::*;

#[derive(ToDevice, Replicate, Parameters)]
struct Net {
    lstm: nn::LSTM,
    layers: Vec<nn::Sequential>,
    store: nn::VarStore,
}

fn main() {}
