//! Wrong settings and wrong models.

use typetorch::Result;
use typetorch::optim::{Adam, AdamW, Group, Sgd};
use typetorch::prelude::*;

use crate::reference::values;

/// Ones with a gradient.
fn ones(length: usize) -> Parameter {
    let parameter = Parameter::new(Tensor::ones_sized([length], Cpu.into()));
    parameter.sum().backward();
    parameter
}

#[track_caller]
fn assert_says<T>(result: Result<T>, start: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.starts_with(start), "{message}");
}

#[test]
fn state_for_another_model_is_refused_before_anything_changes() -> Result<()> {
    let mut optimizer = AdamW::new(&vec![ones(2), ones(2)], 0.1)?;
    let weight = ones(2);
    for (mut model, message) in [
        (
            vec![ones(2)],
            "`1`: the model has no such parameter, so the optimizer was made for another",
        ),
        (vec![ones(2), ones(2), ones(2)], "`2`: the optimizer has no state for this parameter"),
        (vec![ones(2), ones(3)], "`1`: the parameter's shape is [3] and its state's is [2]"),
        (vec![weight.tied(), weight.tied()], "`1`: it is now tied to `0`"),
    ] {
        assert_says(optimizer.step(&mut model), message);
        assert_says(optimizer.follow(&model), message);
        assert!(values(&model).concat().iter().all(|&value| value == 1.0));
    }

    let mut optimizer = AdamW::new(&[weight.tied(), weight], 0.1)?;
    assert_says(optimizer.step(&mut [ones(2), ones(2)]), "`1`: it is no longer tied to `0`");
    Ok(())
}

#[test]
fn a_gradient_that_is_unlike_its_parameter_is_refused() -> Result<()> {
    let mut model = [ones(2), ones(64)];
    model[1].as_tch().grad().set_data(&tch::Tensor::ones([2], tch::kind::FLOAT_CPU));
    assert_says(Sgd::new(&model, 0.1)?.step(&mut model), "`1`: its gradient has another shape");
    assert_eq!(values(&model)[0], [1.0; 2]);
    Ok(())
}

#[test]
fn settings_out_of_range_are_named() -> Result<()> {
    let mut model = [ones(2)];
    assert_says(
        Sgd::new(&model, -0.1),
        "the learning rate must be finite and not negative, but is -0.1",
    );
    assert_says(Sgd::builder(0.1).momentum(f64::NAN).build(&model), "the momentum must");
    assert_says(Sgd::builder(0.1).nesterov().build(&model), "`nesterov()` needs a momentum");
    assert_says(Adam::builder(0.1).betas(0.9, 1.0).build(&model), "the betas must");
    assert_says(Adam::builder(0.1).eps(-1.0).build(&model), "the `eps` must");
    let group = Group::new("0").weight_decay(f64::INFINITY);
    assert_says(Adam::builder(0.1).group(group).build(&model), "the weight decay of the group `0`");

    let mut optimizer = Sgd::new(&model, 0.1)?;
    optimizer.set_learning_rate(f64::NAN);
    assert_says(optimizer.step(&mut model), "the learning rate must");
    Ok(())
}

#[test]
fn an_optimizer_or_a_group_with_nothing_to_train_is_an_error() {
    let model = [ones(2)];
    assert_says(Sgd::new(&model[0].detach(), 0.1), "the model has no parameter to train");
    assert_says(Sgd::builder(0.1).group(Group::new("*.bias")).build(&model), "`*.bias` matches no");
    assert_says(Sgd::builder(0.1).exclude("encoder").build(&model), "`encoder` matches no");
}
