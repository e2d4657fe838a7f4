//! A stored run that every later version must resume. Never write the file again: add another.
//!
//! Version 0.1 saved it after `start()` and three calls of `step`.

use typetorch::nn::{BatchNorm2d, Embedding, Linear};
use typetorch::optim::AdamW;
use typetorch::prelude::*;

use crate::support::*;

#[derive(Parameters)]
struct Model {
    embed: Embedding<3, 2, Cpu>,
    layers: Vec<Linear<2, 2, Cpu>>,
    norm: BatchNorm2d<1, Cpu>,
    head: Parameter<S2<3, 2>, f32, Cpu>,
}

#[derive(Parameters)]
struct Run {
    model: Model,
    optimizer: AdamW,
}

fn start() -> Run {
    let embed = Embedding::new(Cpu);
    let head = embed.weight.tied();
    let mut model =
        Model { embed, layers: vec![Linear::new(Cpu)], norm: BatchNorm2d::new(Cpu), head };
    model.map_parameters(|_, tensor| tensor.ones_like()).unwrap();
    Run { optimizer: AdamW::new(&model, 0.1).unwrap(), model }
}

/// A step on the sum of the squares of all parameters.
fn step(run: &mut Run) {
    run.model.clear_gradients();
    run.model.visit_parameters(|_, parameter| parameter.as_tch().square().sum(None).backward());
    run.optimizer.step(&mut run.model).unwrap();
}

#[test]
fn the_run_that_version_0_1_saved_resumes_as_pytorchs_does() {
    let folder = Folder::new();
    let path = folder.write("run", include_bytes!("run-0.1.safetensors"));
    let mut run = start();
    run.optimizer.set_learning_rate(0.0);
    run.load(path).unwrap();
    assert_eq!(state(&run)["optimizer.state.layers.0.bias.step"], [3.0]);

    // PyTorch's AdamW, from 1 at a rate of 0.1, after its third and fourth step.
    for expected in [0.6989112, 0.6005986] {
        let all = run.model.flatten_parameters();
        let all: Vec<_> = all.iter().flat_map(|parameter| values(parameter.as_tch())).collect();
        assert!(
            all.len() == 14 && all.iter().all(|value| (value - expected).abs() < 1e-6),
            "{all:?}"
        );
        step(&mut run);
    }
}
