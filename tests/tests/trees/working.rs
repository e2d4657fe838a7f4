//! A working copy sends its gradients and its buffers back.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use typetorch::nn::Linear;
use typetorch::optim::Sgd;
use typetorch::prelude::*;
use typetorch::{ErrorKind, Result};
use typetorch_tests::devices_but_mps;

use crate::model::*;

fn loss<T: Float, D: Device>(net: &Net<D, T>, x: &Tensor<S2<3, 2>, T, D>) -> Tensor<(), f32, D> {
    net.head.forward(&net.body.forward(x).matmul(&net.transposed)).cast::<f32>().square().sum()
}

fn gradients(model: &impl Parameters) -> Vec<Option<Vec<f64>>> {
    model.flatten_parameters().iter().map(|p| Some(values(p.grad()?.as_tch()))).collect()
}

#[test]
fn gradients_are_those_of_libtorchs_own_casts() -> Result<()> {
    for device in devices_but_mps() {
        manual_seed(1);
        let net = net(0.0, Cpu)
            .map_tensors(|_, x| if x.dim() > 0 { x.randn_like() } else { x.detach() })?;
        let x = Tensor::<S2<3, 2>, bf16, _>::randn(device);
        {
            let narrow = net.cast::<bf16>()?;
            let there = narrow.value_on(device)?;
            assert_eq!(structure(&*there)[7].1, Some(0));
            loss(&there, &x).backward();
            loss(&there, &x).backward();
        }
        let ours = gradients(&net);

        let leaves = [
            &net.body.weight.detach().erase(),
            &net.body.bias.as_ref().unwrap().detach().erase(),
            &net.head.bias.as_ref().unwrap().detach().erase(),
        ];
        let leaves = leaves.map(|leaf| leaf.as_tch().copy().set_requires_grad(true));
        let [weight, first, second] = leaves
            .each_ref()
            .map(|leaf| leaf.to_kind(tch::Kind::BFloat16).to_device(device.into()));
        let output = x
            .as_tch()
            .linear(&weight, Some(first))
            .matmul(&weight.tr())
            .linear(&weight, Some(second));
        (output.to_kind(tch::Kind::Float).square().sum(None) * 2_i64).backward();
        for (ours, leaf) in [0, 1, 4].map(|index| ours[index].clone().unwrap()).iter().zip(&leaves)
        {
            let theirs = values(&leaf.grad());
            let scale = theirs.iter().fold(0.0, |most: f64, value| most.max(value.abs()));
            assert!(
                ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() <= 0.02 * scale),
                "{ours:?} {theirs:?}"
            );
        }
        // The loss does not use the norm.
        assert_eq!(ours[2..4], [None, None]);
    }
    Ok(())
}

#[test]
fn replicas_train_through_working_copies() -> Result<()> {
    let mut parallel =
        DataParallel::new(Linear::<1, 1, Cpu>::without_bias(Cpu), devices_but_mps())?;
    parallel.model_mut().map_parameters(|_, weight| weight.ones_like())?;
    let mut optimizer = Sgd::new(parallel.model(), 1e-5)?;
    let x = Tensor::<shape![Batch, 1], bf16, _>::ones_sized([8, 1], Cpu);
    parallel.step(&mut optimizer, &x, |_, model, x| {
        Ok(Loss::sum(model.cast::<bf16>()?.forward(&x).cast::<f32>().sum()))
    })?;
    assert!((firsts(parallel.model())[0] - (1.0 - 8e-5)).abs() < 1e-7);
    Ok(())
}

#[test]
fn running_statistics_reach_the_original() -> Result<()> {
    for device in devices_but_mps() {
        let (net, twin) = (net(1.0, CpuN::<2>), net(1.0, device));
        let x = Tensor::<S4<3, 2, 1, 1>, f32, _>::randn(device);
        for _ in 0..2 {
            drop((net.value_on(device)?.norm.forward(&x), twin.norm.forward(&x)));
        }
        assert_eq!(firsts(&net), firsts(&twin));
        assert_eq!(net.norm.num_batches_tracked.item(), 2);
    }
    Ok(())
}

#[test]
fn only_what_a_forward_pass_wrote_goes_back() -> Result<()> {
    let model = RefCell::new(Tensor::<S1<2>, f32, _>::from_array([0.1, 0.1], Cpu).erase());
    let step = Tensor::from_array([0.0_f32, 1.0], Cpu).cast::<bf16>().erase();
    *model.cast::<bf16>()?.borrow_mut() += step;
    assert_eq!(values(model.borrow().as_tch()), [f64::from(0.1_f32), 1.1015625]);

    let reshaped = catch_unwind(AssertUnwindSafe(|| {
        drop(model.cast::<bf16>().unwrap().replace_with(|old| old.sum().erase()));
    }));
    assert!(reshaped.unwrap_err().downcast::<String>().unwrap().contains("transient"));
    Ok(())
}

#[test]
fn its_weights_cannot_be_written_and_frozen_ones_stay_frozen() -> Result<()> {
    let mut net = net(1.0, Cpu);
    net.freeze("norm")?;
    let copy = net.cast::<f64>()?;
    assert!(copy.norm.weight.is_frozen() && !copy.body.weight.is_frozen());
    refused(copy.norm.weight.tied().map_parameters(|_, p| p.zeros_like()), ErrorKind::Invalid, "");
    assert!(no_grad(|| net.cast::<f64>())?.body.weight.is_frozen());

    // A copy of a working copy still leads back.
    copy.body.weight.to_device(CpuN::<1>)?.sum().backward();
    assert_eq!(net.head.weight.grad().unwrap().to_vec(), [1.0; 4]);
    Ok(())
}

#[test]
fn gradients_that_were_one_tensor_come_back_apart() -> Result<()> {
    let mut pair = [(); 2].map(|()| Parameter::new(Tensor::<S2<2, 2>, f32, _>::ones(Cpu)));
    let copy = pair.cast::<f64>()?;
    (copy[0].as_tch().view(-1) + copy[1].as_tch().view(-1)).square().sum(None).backward();
    drop(copy);
    pair.clip_gradient_norm(8_f64.sqrt())?;
    assert!(
        gradients(&pair)
            .into_iter()
            .flat_map(Option::unwrap)
            .all(|value| (value - 1.0).abs() < 1e-5)
    );
    Ok(())
}

#[test]
fn a_cache_is_all_the_copys_own() -> Result<()> {
    #[derive(ToDevice)]
    struct Model(Parameter, #[typetorch(transient)] tch::Tensor);
    let model =
        Model(Parameter::new(Tensor::from_array([1.0], Cpu).erase()), tch::Tensor::from(0_i64));
    drop(model.cast::<bf16>()?.1.shallow_clone().fill_(7));
    assert_eq!(values(&model.1), [0.0]);
    Ok(())
}
