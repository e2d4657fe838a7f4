//! An AdamW step, a clip and a moving average, against tch's calls and PyTorch's fused ones.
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

fn model(shapes: &[Vec<i64>], kind: tch::Kind, device: AnyDevice) -> Result<Vec<Parameter>> {
    let mut model = Vec::new();
    for shape in shapes {
        let weight = Tensor::from_tch(tch::Tensor::randn(shape, (kind, device.into())))?;
        give_gradient(model.push_mut(Parameter::new(weight)).as_tch());
    }
    Ok(model)
}

fn wait(device: AnyDevice) {
    if !device.is_cpu() {
        tch::Cuda::synchronize(0);
    }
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

    let mut model = model(shapes, tch::Kind::Float, device)?;
    let mut optimizer = AdamW::new(&model, 1e-3)?;

    let store = VarStore::new(device.into());
    for (index, shape) in shapes.iter().enumerate() {
        give_gradient(&store.root().randn_standard(&index.to_string(), shape));
    }
    let mut plain = nn::AdamW::default().build(&store, 1e-3)?;

    let [ours, tch, pytorch] = race(
        runs,
        [
            &mut || timed(|| optimizer.step(&mut model).map(|()| wait(device))),
            &mut || timed_each(1, || (plain.step(), wait(device))),
            &mut || peer.ask("step"),
        ],
    )?;
    report(name, ours, ("tch", tch), Some(3.0));
    report(name, ours, ("PyTorch, fused", pytorch), Some(target));

    // The gradients grow again before each clip, so that it has to scale them.
    let grow = |parameters: Vec<tch::Tensor>| {
        parameters.iter().for_each(|parameter| drop(parameter.grad().g_mul_scalar_(2.0)));
        wait(device);
    };
    let handles =
        |model: &[Parameter]| Vec::from_iter(model.iter().map(|p| p.as_tch().shallow_clone()));
    let [ours, tch, pytorch] = race(
        runs,
        [
            &mut || {
                grow(handles(&model));
                timed(|| model.clip_gradient_norm(1.0).map(|_| wait(device)))
            },
            &mut || {
                grow(store.trainable_variables());
                timed_each(1, || (plain.clip_grad_norm(1.0), wait(device)))
            },
            &mut || peer.ask("clip"),
        ],
    )?;
    report(&format!("{name}, clip"), ours, ("tch", tch), Some(1.0));
    report(&format!("{name}, clip"), ours, ("PyTorch", pytorch), Some(1.0));

    let mut average = model.to_device(device)?;
    let mut ours = || timed(|| average.lerp_towards(&model, 1e-3).map(|()| wait(device)));
    let [ours, pytorch] = race(runs, [&mut ours, &mut || peer.ask("average")])?;
    report(&format!("{name}, average"), ours, ("PyTorch", pytorch), Some(1.0));
    Ok(())
}

/// bf16 weights and gradients, against PyTorch's fused step on `f32` master weights.
fn compare_16_bits(name: &str, shapes: &[Vec<i64>], runs: usize, device: AnyDevice) -> Result<()> {
    let peer = Peer::start(
        python(include_str!("../../peers/adamw.py"))?.args([&device.to_string(), "bf16"]),
    )?;
    peer.send(&format!("{shapes:?}"))?;
    let mut model = model(shapes, tch::Kind::BFloat16, device)?;
    let mut optimizer = AdamW::new(&model, 1e-3)?;
    let mut ours = || timed(|| optimizer.step(&mut model).map(|()| wait(device)));
    let [ours, pytorch] = race(runs, [&mut ours, &mut || peer.ask("step")])?;
    report(&format!("{name}, bf16"), ours, ("PyTorch, fused", pytorch), Some(1.0));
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
    models.iter().try_for_each(|(name, shapes, runs, target)| {
        compare(name, shapes, *runs, *target, device)?;
        compare_16_bits(name, shapes, *runs, device)
    })
}
