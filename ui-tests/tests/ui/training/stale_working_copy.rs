use typetorch::{nn::Linear, optim::Sgd, prelude::*};

fn train(mut model: Linear<2, 2, Cpu>, mut optimizer: Sgd) -> typetorch::Result<()> {
    let copy = model.cast::<bf16>()?;
    loop {
        copy.weight.sum().backward();
        optimizer.step(&mut model)?;
    }
}

fn main() {}
