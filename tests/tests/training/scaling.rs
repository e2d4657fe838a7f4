//! The loss scaler, against PyTorch's `GradScaler`.

use anyhow::Result;
use typetorch::nn::Linear;
use typetorch::optim::{LossScaler, Sgd};
use typetorch::{ErrorKind, prelude::*};
use typetorch_tests::devices_but_mps;

use crate::reference::{assert_parameters, file, input};

type Rows<D> = Tensor<(Batch, Const<4>), f32, D>;

/// So small that its gradients round to 0 in `f16`.
fn loss<D: Device>(model: &Linear<4, 4, D>, x: &Rows<D>) -> Result<Tensor<(), f32, D>> {
    Ok(model.cast::<f16>()?.forward(&x.cast()).cast::<f32>().square().mean() * 1e-8)
}

/// Twelve steps, of which the fourth and fifth overflow in their last row. The run is saved and loaded
/// half-way.
fn train(
    mut gradient: impl FnMut(&mut Linear<4, 4>, &Rows<Cpu>, &LossScaler) -> Result<()>,
    device: AnyDevice,
) -> Result<()> {
    let (folder, new_scaler) =
        (tempfile::tempdir()?, || LossScaler::new().initial_exponent(30).growth_interval(3));
    let mut model =
        Checkpoint::open(file("scaler-start"))?.ignore("x").build(|| Linear::new(device))?;
    let (mut optimizer, mut scaler, mut scales) =
        (Sgd::new(&model, 1e7)?, new_scaler(), Vec::new());
    for step in 0..12 {
        let x: Rows<Cpu> = input("scaler-start", "x", Cpu);
        if step == 3 || step == 4 {
            x.select(Batch, -1).fill_(2e3);
        }
        gradient(&mut model, &x, &scaler)?;
        assert_eq!(scaler.step(&mut optimizer, &mut model)?, step != 3 && step != 4);
        model.clear_gradients();
        scaler.save(folder.path().join("scaler"))?;
        scaler = new_scaler();
        scaler.load(folder.path().join("scaler"))?;
        scales.push(scaler.scale());
    }
    assert_eq!(scales, input::<(Dyn,), f64, _>("scaler-end", "scales", Cpu).to_vec());
    assert_parameters(&model, "scaler-end", 1e-3);
    Ok(())
}

#[test]
fn scales_skips_and_weights_are_pytorchs_also_when_gradients_accumulate() -> Result<()> {
    for device in devices_but_mps() {
        train(
            |model, x, scaler| Ok(scaler.backward(&loss(model, &x.to_device(device)?)?)?),
            device,
        )?;
        let in_halves = |model: &mut _, x: &Rows<Cpu>, scaler: &LossScaler| {
            let half = |start| loss(model, &x.narrow(Batch, start, 5).to_device(device)?);
            [0, 5].into_iter().try_for_each(|start| Ok(scaler.backward(&(half(start)? / 2))?))
        };
        train(in_halves, device)?;
    }
    Ok(())
}

#[test]
fn an_overflow_on_one_replica_skips_the_step_on_all() -> Result<()> {
    let on_replicas = |model: &mut Linear<4, 4>, x: &Rows<Cpu>, scaler: &LossScaler| {
        let tied =
            Linear { weight: model.weight.tied(), bias: model.bias.as_ref().map(Parameter::tied) };
        let mut parallel = DataParallel::new(tied, devices_but_mps())?;
        let (early, late) = (x.narrow(Batch, 0, 3), x.narrow(Batch, 3, 7));
        parallel.accumulate(&early, |_, model, x| {
            Ok(Loss::mean(loss(model, &x)?, x.numel()).scaled(scaler))
        })?;
        parallel.backward(&late, |_, model, x| {
            Ok(Loss::mean(loss(model, &x)?, x.numel()).scaled(scaler))
        })?;
        Ok(())
    };
    train(on_replicas, Cpu.into())
}

#[test]
fn what_scaling_cannot_save_is_an_error() -> Result<()> {
    let (mut scaler, mut model) = (LossScaler::new(), Linear::<4, 4, Cpu>::new(Cpu));
    let narrow = model.to_dtype::<f16>()?;
    assert!(
        scaler.backward(&narrow.weight.sum()).unwrap_err().to_string().contains("weights in f32")
    );
    assert!(scaler.update(&mut model).unwrap_err().to_string().contains("`backward` first"));

    let mut parallel = DataParallel::new(model.to_device(Cpu)?, [Cpu])?;
    let (mut optimizer, x) = (Sgd::new(parallel.model(), 0.1)?, Rows::ones_sized([2, 4], Cpu));
    let stepped = parallel
        .step(&mut optimizer, &x, |_, model, x| Ok(Loss::sum(loss(model, &x)?).scaled(&scaler)));
    assert!(stepped.unwrap_err().to_string().contains("the scaler's `step`"));

    let mut never_finite = || {
        scaler.backward(&(model.weight.sum() * f64::NAN)).and_then(|()| scaler.update(&mut model))
    };
    let error = (0..40).find_map(|_| never_finite().err()).unwrap();
    assert_eq!((error.kind(), error.path()), (ErrorKind::NonFinite, Some("weight")));
    Ok(())
}

#[test]
fn a_gradient_whose_square_overflows_is_still_finite() -> typetorch::Result<()> {
    for device in typetorch_tests::devices() {
        let mut weight = Parameter::new(Tensor::<S1<100>, f32, _>::ones(device));
        (weight.sum() * 1e30).backward();
        assert!(LossScaler::new().update(&mut weight)?);
    }
    Ok(())
}
