//! An optimizer's state moves, casts, saves and loads with the model.

use typetorch::Result;
use typetorch::nn::Linear;
use typetorch::optim::{AdamW, Builder, Sgd};
use typetorch::prelude::*;
use typetorch_tests::devices_but_mps;

use crate::models::Text;
use crate::reference::values;

fn after<O: Optimizer>(steps: usize, builder: &Builder<O>) -> Result<(Text<Cpu>, O)> {
    let mut text = Text::like_pytorch(Cpu);
    let mut optimizer = builder.build(&text)?;
    text.train_for(steps, &mut optimizer);
    Ok((text, optimizer))
}

#[test]
fn three_steps_a_move_and_three_more_equal_six() -> Result<()> {
    let builder = AdamW::builder(0.01);
    let (three, six) = (after(3, &builder)?, values(&after(6, &builder)?).concat());
    // Each replica starts from three steps, so no step of one shows in another's state.
    for (mut text, mut optimizer) in three.replicate(&devices_but_mps()[..])? {
        let device = text.device()?.unwrap();
        assert_eq!(optimizer.device()?, Some(device));
        text.train_for(3, &mut optimizer);
        let tolerance = if device.is_cpu() { 0.0 } else { 1e-4 };
        assert!(values(&text).concat().iter().zip(&six).all(|(a, b)| (a - b).abs() <= tolerance));
    }
    Ok(())
}

#[test]
fn an_optimizer_left_behind_fails_until_it_follows() -> Result<()> {
    let builder = AdamW::builder(0.01);
    let (text, mut optimizer) = after(3, &builder)?;

    let mut moved = text.to_device(CpuN::<1>)?;
    assert_eq!(
        optimizer.step(&mut moved).unwrap_err().to_string(),
        "`tokens.weight`: the parameter is on cpu:1, but the optimizer's state is on cpu: move \
         `(model, optimizer)` as one value, or call `optimizer.follow(&model)`"
    );
    optimizer.follow(&moved)?;
    moved.train_for(3, &mut optimizer);
    assert_eq!(values(&moved), values(&after(6, &builder)?));
    Ok(())
}

#[test]
fn state_follows_a_model_with_pinned_parameters() -> Result<()> {
    #[derive(ToDevice, Parameters)]
    struct Mixed<D: Device, T: Float> {
        free: Linear<2, 2, D, T>,
        pinned: Linear<2, 2, Cpu, f32>,
    }
    let model: Mixed<Cpu, f32> = Mixed { free: Linear::new(Cpu), pinned: Linear::new(Cpu) };
    let mut optimizer = AdamW::new(&model, 0.1)?;
    let mut model = model.to_device(CpuN::<1>)?.to_dtype::<f64>()?;
    optimizer.follow(&model)?;

    model.named_parameters().iter().for_each(|(_, parameter)| parameter.sum().backward());
    let before = values(&model).concat();
    optimizer.step(&mut model)?;
    assert_eq!(optimizer.devices(), [AnyDevice::Cpu(1), AnyDevice::Cpu(0)]);
    let expected = before.iter().map(|before| before * 0.999 - 0.1);
    assert!(values(&model).concat().iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6));
    Ok(())
}

fn resumes<O: Optimizer>(builder: &Builder<O>) -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("run.safetensors");
    let mut run = after(3, builder)?;
    run.1.set_learning_rate(0.003);
    run.save(&path)?;
    run.0.train_for(4, &mut run.1);

    let text = Text::<Cpu>::new(Cpu);
    let optimizer = builder.build(&text)?;
    let mut resumed = (text, optimizer);
    resumed.load(&path)?;
    assert_eq!(resumed.1.learning_rate(), 0.003);
    resumed.0.train_for(4, &mut resumed.1);
    assert_eq!(values(&resumed), values(&run));
    Ok(())
}

#[test]
fn a_resumed_run_equals_an_uninterrupted_one() -> anyhow::Result<()> {
    resumes(&AdamW::builder(0.01))?;
    resumes(&Sgd::builder(0.01).momentum(0.9).dampening(0.5))
}

#[test]
fn a_cast_to_bf16_rounds_no_state_and_a_parameter_that_never_stepped_has_none() -> anyhow::Result<()>
{
    let mut model: Linear<1, 1, Cpu> = Linear::new(Cpu);
    let mut optimizer = AdamW::new(&model, 0.001)?;
    model.weight.sum().backward();
    (0..257).try_for_each(|_| optimizer.step(&mut model))?;
    let (mut model, mut optimizer) = (model, optimizer).to_dtype::<bf16>()?;
    (0..2).try_for_each(|_| optimizer.step(&mut model))?;

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("optimizer.safetensors");
    optimizer.save(&path)?;
    let saved = tch::Tensor::read_safetensors(&path)?;
    let describe = |(key, tensor): &(String, tch::Tensor)| match tensor.dim() {
        0 => format!("{key} = {}", tensor.double_value(&[])),
        _ => format!("{key}: {:?}", tensor.kind()),
    };
    let mut saved: Vec<_> = saved.iter().map(describe).collect();
    saved.sort();
    let expected = [
        "lr = 0.001",
        "settings: Uint8",
        "state.weight.exp_avg: Float",
        "state.weight.exp_avg_sq: Float",
        "state.weight.remainder: Float",
        "state.weight.step = 259",
    ];
    assert_eq!(saved, expected);
    Ok(())
}
