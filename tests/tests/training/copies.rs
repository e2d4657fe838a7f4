//! A gradient that goes to a copy of a parameter is never lost unseen.

use typetorch::Result;
use typetorch::nn::Linear;
use typetorch::optim::Sgd;
use typetorch::prelude::*;

type Layer = Linear<2, 2, Cpu>;

fn x<T: Float, D: Device>(device: D) -> Tensor<S2<3, 2>, T, D> {
    Tensor::ones(device)
}

#[track_caller]
fn assert_lost(stepped: Result<()>, path: &str) {
    let error = stepped.unwrap_err();
    assert!(error.path() == Some(path) && error.to_string().contains("went to a copy"), "{error}");
}

#[test]
fn a_step_with_no_gradient_is_an_error() -> Result<()> {
    let mut layer = Layer::new(Cpu);
    let mut optimizer = Sgd::new(&layer, 0.1)?;
    assert!(
        optimizer
            .step(&mut layer)
            .unwrap_err()
            .to_string()
            .starts_with("`weight`: it has no gradient")
    );
    layer.freeze("**")?;
    assert!(optimizer.step(&mut layer).unwrap_err().to_string().contains("frozen or excluded"));
    Ok(())
}

#[test]
fn a_forward_pass_through_a_copy_makes_the_step_an_error() -> Result<()> {
    let mut model = [Layer::new(Cpu), Layer::new(Cpu)];
    let mut optimizer = Sgd::new(&model, 0.1)?;
    model[0].to_dtype::<bf16>()?.forward(&x(Cpu)).sum().backward();
    assert_lost(optimizer.step(&mut model), "0.weight");

    // One layer of two, through two copies, of which the last is still alive.
    model.clear_gradients();
    let copy = no_grad(|| model[1].to_dtype::<f64>()?.to_device(CpuN::<1>))?;
    copy.forward(&model[0].forward(&x(Cpu)).cast().to_device(CpuN::<1>)?).sum().backward();
    assert_lost(optimizer.step(&mut model), "1.weight");

    // A weight that has a gradient from its other use.
    model.clear_gradients();
    let hidden = model[0].forward(&x(Cpu));
    hidden.matmul(&*model[0].weight.to_device(Cpu)?).sum().backward();
    assert_lost(optimizer.step(&mut model), "0.weight");

    model.clear_gradients();
    model[0].weight.value_on(CpuN::<1>)?.cast::<bf16>().sum().backward();
    optimizer.step(&mut model)
}

#[test]
fn copies_that_train_or_serve_by_themselves_stay_silent() -> Result<()> {
    let layer = Layer::new(Cpu);
    let run = (Sgd::new(&layer, 0.1)?, layer);
    let (mut twin, serving, mut by_hand) =
        (run.to_device(Cpu)?, run.1.to_device(Cpu)?, run.1.to_device(Cpu)?);
    let mut student = run.1.to_dtype::<f64>()?;
    let (mut own, (mut optimizer, mut layer)) = (Sgd::new(&student, 0.1)?, run);
    for _ in 0..2 {
        drop(serving.forward(&x(Cpu)));
        let outputs = [&layer, &twin.1, &by_hand].map(|layer| layer.forward(&x(Cpu)).sum());
        (Tensor::stack_all(&outputs, Last).sum() + student.forward(&x(Cpu)).sum()).backward();
        by_hand.weight -= by_hand.weight.grad().unwrap() * 0.1;
        by_hand.clear_gradients();
        optimizer.step(&mut layer)?;
        twin.0.step(&mut twin.1)?;
        own.step(&mut student)?;
    }
    assert!(layer.weight.equal(&twin.1.weight));
    Ok(())
}
