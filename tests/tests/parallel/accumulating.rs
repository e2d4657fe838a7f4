//! The model's gradient is the whole one, also while it accumulates.

use typetorch::nn::Linear;
use typetorch::optim::Sgd;
use typetorch::prelude::*;
use typetorch::{Failure, Replica};
use typetorch_tests::devices_but_mps;

use crate::model::{Reduction, assert_close, cpus, data, gradients, loss, net, weights};

/// A layer whose gradient is the mean of its inputs.
fn probe<T: Float>(devices: &[AnyDevice]) -> DataParallel<Linear<2, 1, AnyDevice, T>> {
    DataParallel::new(Linear::<2, 1, Cpu, T>::without_bias(Cpu), devices).unwrap()
}

fn rows<T: Float>(count: usize, value: f64) -> Tensor<shape![Batch, 2], T, Cpu> {
    Tensor::full_sized([count, 2], value, Cpu)
}

fn mean_output<'id, T: Float>(
    _: Replica<'id>,
    layer: &Linear<2, 1, Replica<'id>, T>,
    x: Tensor<shape![Batch, 2], T, Replica<'id>>,
) -> Result<Loss, Failure> {
    Ok(Loss::mean(layer.forward(&x).mean(), x.size(Batch)))
}

fn gradient<T: Float>(parallel: &DataParallel<Linear<2, 1, AnyDevice, T>>) -> Vec<f64> {
    parallel.model().weight.grad().unwrap().cast::<f64>().to_vec()
}

#[test]
fn a_gradient_is_right_whatever_the_parameters_strides() -> anyhow::Result<()> {
    for first in devices_but_mps() {
        for second in devices_but_mps() {
            let fused = Tensor::<S2<2, 6>, f32, _>::ones(first);
            let layer = Linear {
                weight: Parameter::new(fused.narrow(Last, 0, Const::<2>).t()),
                bias: None,
            };
            let mut parallel = DataParallel::new(layer, [first, second])?;
            let x = Tensor::from_array([[1.0_f32, 10.0]; 2], Cpu);
            parallel.backward(&x, |_, layer, x| Ok(Loss::sum(layer.forward(&x).sum())))?;
            assert_eq!(parallel.model().weight.grad().unwrap().to_array(), [[2.0, 20.0]; 2]);
        }
    }
    Ok(())
}

#[test]
fn a_clear_discards_what_has_accumulated() -> anyhow::Result<()> {
    let mut parallel = probe::<f32>(&cpus(2));
    parallel.accumulate(&rows::<f32>(4, f64::NAN), mean_output)?;
    parallel.model_mut().clear_gradients();
    assert!(parallel.model().weight.grad().is_none());
    assert!(parallel.backward(&rows::<f32>(4, 3.0), mean_output)?.is_finite());
    assert_eq!(gradient(&parallel), [3.0; 2]);
    Ok(())
}

#[test]
fn a_clear_of_one_layer_leaves_the_others_accumulating() -> anyhow::Result<()> {
    let (mut parallel, mut alone) = (DataParallel::new(net(0), cpus(2))?, net(0));
    parallel.accumulate(&data(0, 4), loss(Reduction::Sum))?;
    alone.loss(&data(0, 4), Reduction::Sum).0.backward();
    parallel.model_mut().first.bias.clear_gradients();
    alone.first.bias.clear_gradients();
    parallel.backward(&data(1, 3), loss(Reduction::Sum))?;
    alone.loss(&data(1, 3), Reduction::Sum).0.backward();
    assert_close(&gradients(parallel.model()), &gradients(&alone));
    Ok(())
}

#[test]
fn an_accumulated_gradient_can_be_read_clipped_and_stepped_on() -> anyhow::Result<()> {
    let mut parallel = probe::<f64>(&cpus(3));
    let (mut optimizer, before) = (Sgd::new(parallel.model(), 1.0)?, weights(parallel.model()));
    parallel.accumulate(&rows::<f64>(2, 1.0), mean_output)?;
    parallel.accumulate(&rows::<f64>(6, 5.0), mean_output)?;
    assert_close(&gradient(&parallel), &[4.0; 2]);
    assert_close(&[parallel.model_mut().clip_gradient_norm(100.0)?], &[32_f64.sqrt()]);
    optimizer.step(parallel.model_mut())?;
    assert_close(&weights(parallel.model()), &[before[0] - 4.0, before[1] - 4.0]);

    // That step has ended the accumulation.
    parallel.accumulate(&rows::<f64>(2, 7.0), mean_output)?;
    assert_close(&gradient(&parallel), &[7.0; 2]);
    Ok(())
}

#[test]
fn half_precision_gradients_do_not_overflow_in_either_order_of_sizes() -> anyhow::Result<()> {
    for [first, second] in [[1, 4096], [4096, 1]] {
        let mut parallel = probe::<f16>(&cpus(2));
        parallel.accumulate(&rows::<f16>(first, 20.0), mean_output)?;
        parallel.backward(&rows::<f16>(second, 20.0), mean_output)?;
        assert_eq!(gradient(&parallel), [20.0; 2]);
    }
    Ok(())
}

#[test]
fn a_backward_pass_inside_the_closure_is_refused() {
    for count in [1, 2, 4] {
        let mut parallel = probe::<f32>(&cpus(count));
        let refused = parallel.backward(&rows::<f32>(4, 1.0), |device, layer, x| {
            layer.forward(&x).mean().backward();
            mean_output(device, layer, x)
        });
        let error = refused.unwrap_err().to_string();
        assert!(error.contains("`weight`") && error.contains("do not call `backward`"), "{error}");
        parallel.backward(&rows::<f32>(4, 1.0), mean_output).unwrap();
        assert_eq!(gradient(&parallel), [1.0; 2]);
    }
}

#[test]
fn a_gradient_from_outside_is_not_dropped_unseen() -> anyhow::Result<()> {
    let mut parallel = probe::<f32>(&cpus(2));
    parallel.model().weight.sum().backward();
    let error = parallel.backward(&rows::<f32>(4, 3.0), mean_output).unwrap_err();
    assert_eq!((error.path(), gradient(&parallel)), (Some("weight"), vec![1.0; 2]));
    parallel.model_mut().clear_gradients();
    parallel.backward(&rows::<f32>(4, 3.0), mean_output)?;
    parallel.model().weight.sum().backward();
    assert_eq!(gradient(&parallel), [4.0; 2]);
    Ok(())
}

#[test]
fn a_gradient_that_is_kept_outlives_later_steps() -> anyhow::Result<()> {
    let mut parallel = probe::<f32>(&cpus(2));
    let mut history = Vec::new();
    for value in [1.0, 2.0, 3.0, 4.0] {
        parallel.backward(&rows::<f32>(4, value), mean_output)?;
        let kept = parallel.model().weight.grad().unwrap();
        history.push(if value == 2.0 { kept.detach() } else { kept });
    }
    assert_eq!(Vec::from_iter(history.iter().map(|kept| kept.to_vec()[0])), [1.0, 2.0, 3.0, 4.0]);
    Ok(())
}

#[test]
fn a_gradient_that_goes_to_a_copy_in_the_closure_is_an_error() {
    let mut parallel = DataParallel::new(net(0), cpus(2)).unwrap();
    let refused = parallel.backward(&data(0, 4), |device, net, shard| {
        Ok(Loss::sum(net.first.forward(&net.second.to_device(device)?.forward(&shard.x)).sum()))
    });
    assert!(
        refused.unwrap_err().to_string().contains("`first.weight`: its gradient went to a copy")
    );
}
