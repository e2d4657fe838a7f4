//! One AdamW step, against tch's optimizer and PyTorch's fused one.
//!
//! With `large` or `small` as its argument, it times only that model, and with `gpu`, both on a card.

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

fn compare(
    name: &str,
    shapes: &[Vec<i64>],
    runs: usize,
    target: f64,
    device: AnyDevice,
) -> Result<()> {
    let peer = Peer::start(python(include_str!("../../peers/adamw.py"))?.arg(device.to_string()))?;
    peer.send(&format!("{shapes:?}"))?;

    let mut model = Vec::<Parameter<AnyShape, f32>>::new();
    for shape in shapes {
        let weight =
            Tensor::from_tch(tch::Tensor::randn(shape, (tch::Kind::Float, device.into())))?;
        give_gradient(model.push_mut(Parameter::new(weight)).as_tch());
    }
    let mut optimizer = AdamW::new(&model, 1e-3)?;

    let store = VarStore::new(device.into());
    for (index, shape) in shapes.iter().enumerate() {
        give_gradient(&store.root().randn_standard(&index.to_string(), shape));
    }
    let mut plain = nn::AdamW::default().build(&store, 1e-3)?;

    let wait = || {
        if !device.is_cpu() {
            tch::Cuda::synchronize(0);
        }
    };
    let [ours, tch, pytorch] = race(
        runs,
        [
            &mut || timed(|| optimizer.step(&mut model).map(|()| wait())),
            &mut || timed_each(1, || (plain.step(), wait())),
            &mut || peer.ask("step"),
        ],
    )?;
    report(name, ours, ("tch", tch), Some(3.0));
    report(name, ours, ("PyTorch, fused", pytorch), Some(target));
    Ok(())
}

fn main() -> Result<()> {
    let mut only = std::env::args().nth(1);
    let device =
        only.take_if(|word| word == "gpu").map_or(AnyDevice::Cpu(0), |_| AnyDevice::Cuda(0));
    // Both sides run one kernel on the large model, so level means within the noise.
    let mut models = vec![("large", shapes::large(), 3, 0.95), ("small", shapes::small(), 15, 2.0)];
    models.retain(|(name, ..)| only.as_ref().is_none_or(|only| only == name));
    ensure!(!models.is_empty(), "the models are `large` and `small`");

    println!("An AdamW step on {device}");
    models
        .iter()
        .try_for_each(|(name, shapes, runs, target)| compare(name, shapes, *runs, *target, device))
}
