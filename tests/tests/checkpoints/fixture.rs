//! Stored runs that every later version must resume. Never write a file again: add another.
//!
//! The version in its name saved each after `start()` and three calls of `step`.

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
fn the_run_that_each_version_saved_resumes_as_pytorchs_does() {
    resumes(include_bytes!("run-0.1.safetensors"));
    resumes(include_bytes!("run-0.2.safetensors"));
}

#[test]
fn the_16_bit_state_of_format_1_is_widened_whole() {
    let folder = Folder::new();
    let bf16 =
        |value: f64| tch::Tensor::full([1, 1], value, (tch::Kind::BFloat16, tch::Device::Cpu));
    let file = std::collections::BTreeMap::from([
        ("0.weight", bf16(1.0)),
        ("1.lr", tch::Tensor::from(0.125)),
        ("1.state.weight.step", tch::Tensor::from(1_i64)),
        ("1.state.weight.exp_avg", bf16(0.25)),
        ("1.state.weight.exp_avg_sq", bf16(0.5)),
    ]);
    let model = Linear::<1, 1, Cpu, bf16>::without_bias(Cpu);
    let optimizer = AdamW::new(&model, 0.0).unwrap();
    let mut run = (model, optimizer);
    run.load(folder.save(&file)).unwrap();
    assert_eq!(
        state(&run),
        state(&file).into_iter().chain(state(&run).remove_entry("1.settings")).collect()
    );

    run.0.weight.sum().backward();
    run.1.step(&mut run.0).unwrap();
    let now = state(&run);
    let moments = [now["1.state.weight.exp_avg"][0], now["1.state.weight.exp_avg_sq"][0]];
    assert!((moments[0] - 0.325).abs() < 1e-6 && (moments[1] - 0.5005).abs() < 1e-6, "{moments:?}");
    assert_eq!(now["1.state.weight.step"], [2.0]);
}

fn resumes(file: &[u8]) {
    let folder = Folder::new();
    let path = folder.write("run", file);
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
