//! One AdamW step on the CPU, against tch's optimizer and PyTorch's fused one.
//!
//! With `large` or `small` as its argument, it times only that model.

use anyhow::{Result, ensure};
use typetorch::optim::AdamW;
use typetorch::prelude::*;
use typetorch::tch::nn::{self, OptimizerConfig, VarStore};
use typetorch_benches::peer::{Peer, python};
use typetorch_benches::shapes;
use typetorch_benches::timing::{race, report, timed, timed_each};

fn give_gradient(parameter: &tch::Tensor) {
    (parameter * parameter.randn_like()).sum(None).backward();
}

fn compare(name: &str, shapes: &[Vec<i64>], runs: usize, target: f64) -> Result<()> {
    let peer = Peer::start(&mut python(include_str!("../../peers/adamw.py"))?)?;
    peer.send(&format!("{shapes:?}"))?;

    let mut model = Vec::<Parameter<AnyShape, f32, Cpu>>::new();
    for shape in shapes {
        let weight = Tensor::from_tch(tch::Tensor::randn(shape, tch::kind::FLOAT_CPU))?;
        give_gradient(model.push_mut(Parameter::new(weight)).as_tch());
    }
    let mut optimizer = AdamW::new(&model, 1e-3)?;

    let store = VarStore::new(tch::Device::Cpu);
    for (index, shape) in shapes.iter().enumerate() {
        give_gradient(&store.root().randn_standard(&index.to_string(), shape));
    }
    let mut plain = nn::AdamW::default().build(&store, 1e-3)?;

    let [ours, tch, pytorch] = race(
        runs,
        [
            &mut || timed(|| optimizer.step(&mut model)),
            &mut || timed_each(1, || plain.step()),
            &mut || peer.ask("step"),
        ],
    )?;
    report(name, ours, ("tch", tch), Some(3.0));
    report(name, ours, ("PyTorch, fused", pytorch), Some(target));
    Ok(())
}

fn main() -> Result<()> {
    let only = std::env::args().nth(1);
    // Both sides run one kernel on the large model, so level means within the noise.
    let mut models = vec![("large", shapes::large(), 3, 0.95), ("small", shapes::small(), 15, 2.0)];
    models.retain(|(name, ..)| only.as_ref().is_none_or(|only| only == name));
    ensure!(!models.is_empty(), "the models are `large` and `small`");

    println!("An AdamW step");
    models.iter().try_for_each(|(name, shapes, runs, target)| compare(name, shapes, *runs, *target))
}
