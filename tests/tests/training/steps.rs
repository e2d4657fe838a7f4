//! What a step does.

use typetorch::Result;
use typetorch::optim::{Adam, AdamW, Builder, Group, Sgd};
use typetorch::prelude::*;
use typetorch_tests::devices_but_mps;

use crate::models::Text;
use crate::reference::{assert_parameters, values};

/// With groups, a tie, a layer that is unfrozen late and a change of rate.
fn hundred_steps<T: Float, O: Optimizer>(
    builder: &Builder<O>,
    device: AnyDevice,
) -> Result<Text<AnyDevice, T>> {
    let mut text = Text::like_pytorch(device);
    text.freeze("hidden")?;
    let mut optimizer = builder.build(&text)?;
    text.train_for(20, &mut optimizer);
    text.unfreeze("hidden")?;
    text.train_for(30, &mut optimizer);
    optimizer.set_learning_rate(optimizer.learning_rate() / 4.0);
    text.train_for(50, &mut optimizer);
    Ok(text)
}

fn matches_pytorch<O: Optimizer>(name: &str, builder: Builder<O>) -> Result<()> {
    let builder = builder
        .group(Group::new("*.bias").weight_decay(0.0))
        .group(Group::new("norm").lr_scale(0.5));
    for device in devices_but_mps().into_iter().skip(1) {
        assert_parameters(
            &hundred_steps::<f32, O>(&builder, device)?,
            &format!("{name}-f32"),
            1e-4,
        );
        assert_parameters(
            &hundred_steps::<f64, O>(&builder, device)?,
            &format!("{name}-f64"),
            1e-10,
        );
    }
    Ok(())
}

#[test]
fn a_hundred_sgd_steps_match_pytorch() -> Result<()> {
    matches_pytorch("sgd", Sgd::builder(0.01))?;
    matches_pytorch(
        "momentum",
        Sgd::builder(0.01).momentum(0.9).dampening(0.1).weight_decay(0.01),
    )?;
    matches_pytorch("nesterov", Sgd::builder(0.01).momentum(0.8).nesterov())
}

#[test]
fn a_hundred_adam_steps_match_pytorch() -> Result<()> {
    matches_pytorch("adam", Adam::builder(0.01).betas(0.8, 0.99).eps(1e-6).weight_decay(0.01))?;
    matches_pytorch("adamw", AdamW::builder(0.01))
}

fn ones() -> Parameter<S1<2>, f32, Cpu> {
    Parameter::new(Tensor::ones(Cpu))
}

#[test]
fn a_tie_is_updated_once_and_grouped_by_either_name() -> Result<()> {
    let weight = ones();
    let mut model = [weight.tied(), weight];
    let mut optimizer = Sgd::builder(0.5).group(Group::new("1").lr_scale(0.5)).build(&model)?;
    (model[0].sum() + model[1].sum()).backward();
    optimizer.step(&mut model)?;
    assert_eq!(model[1].to_vec(), [0.5; 2]);
    Ok(())
}

#[test]
fn unused_frozen_and_excluded_parameters_do_not_even_decay() -> Result<()> {
    let mut model = [ones(), ones(), ones(), ones()];
    let mut optimizer = AdamW::builder(0.1).weight_decay(0.5).exclude("2").build(&model)?;
    model[1..].iter().for_each(|parameter| parameter.sum().backward());
    drop(model[1].as_tch().set_requires_grad(false));
    optimizer.step(&mut model)?;
    assert_eq!(values(&model)[..3], [[1.0; 2]; 3]);
    assert!((values(&model)[3][0] - 0.85).abs() < 1e-6);
    Ok(())
}

#[test]
fn a_graph_from_before_a_step_fails_loudly() -> Result<()> {
    let square = || tch::Tensor::ones([4, 4], tch::kind::FLOAT_CPU);
    for layout in [square(), square().tr(), square().narrow(1, 0, 2)] {
        let mut weight = Parameter::new(Tensor::<AnyShape, f32, Cpu>::from_tch(layout)?);
        let mut optimizer = Adam::new(&weight, 0.1)?;
        let stale = (&weight * &weight).sum();
        weight.sum().backward();
        optimizer.step(&mut weight)?;
        assert!(stale.try_backward().unwrap_err().to_string().contains("modified by an inplace"));
    }
    Ok(())
}

#[test]
fn raw_tensors_may_be_frozen_unfrozen_and_cached_between_steps() -> Result<()> {
    let raw = |trainable| tch::Tensor::ones([1], tch::kind::FLOAT_CPU).set_requires_grad(trainable);
    let mut model = (None::<tch::Tensor>, raw(true), raw(false));
    let mut optimizer = Sgd::builder(0.25).momentum(0.5).build(&model)?;
    for trainable in [false, true, false] {
        model.0 = (!trainable).then(|| raw(false));
        model.clear_gradients();
        (&model.1 + model.2.set_requires_grad(trainable)).backward();
        optimizer.step(&mut model)?;
    }
    assert_eq!([model.1.double_value(&[0]), model.2.double_value(&[0])], [-0.0625, 0.75]);
    Ok(())
}
