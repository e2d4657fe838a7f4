//! A failed step names its replica, and leaves the model as it was.

use typetorch::nn::BatchNorm2d;
use typetorch::optim::Sgd;
use typetorch::prelude::*;
use typetorch::{ErrorKind, Failure};

use crate::model::{Reduction, assert_close, cpus, data, gradients, loss, net, weights};
use crate::state::images;

#[test]
fn a_replicas_error_or_panic_names_its_device_and_changes_nothing() {
    let mut parallel = DataParallel::new(BatchNorm2d::<2, Cpu, f64>::new(Cpu), cpus(3)).unwrap();
    let mut optimizer = Sgd::new(parallel.model(), 0.1).unwrap();
    let state = |norm: &BatchNorm2d<2, AnyDevice, f64>| {
        (weights(norm), norm.running_mean.to_vec(), gradients(norm))
    };
    let before = state(parallel.model());

    type Fail = fn() -> Result<(), Failure>;
    let failures: [(Fail, &str); 2] = [
        (
            || Ok(Err(anyhow::anyhow!("no data").context("loading"))?),
            "replica 2, on cpu:2, failed: loading: no data",
        ),
        (|| panic!("lost {}", 1), "replica 2, on cpu:2, panicked: lost 1"),
    ];
    for (fail, message) in failures {
        let stepped = parallel.step(&mut optimizer, &images(9), |device, norm, x| {
            let loss = Loss::sum(norm.forward(&x).exp().sum());
            if device.to_any() == AnyDevice::Cpu(2) {
                fail()?;
            }
            Ok(loss)
        });
        assert_eq!(stepped.unwrap_err().to_string(), message);
        assert_eq!(state(parallel.model()), before);
    }
    parallel
        .step(&mut optimizer, &images(9), |_, norm, x| Ok(Loss::sum(norm.forward(&x).sum())))
        .unwrap();
    assert_eq!(parallel.model().num_batches_tracked.item(), 1);
}

#[test]
fn a_failure_drops_what_had_accumulated() {
    let mut parallel = DataParallel::new(net(0), cpus(2)).unwrap();
    parallel.accumulate(&data(0, 4), loss(Reduction::Mean)).unwrap();
    let mixed = parallel.backward(&data(1, 4), loss(Reduction::Sum)).unwrap_err();
    assert!(mixed.to_string().contains("some are means"), "{mixed}");

    parallel.backward(&data(2, 4), loss(Reduction::Mean)).unwrap();
    let alone = net(0);
    alone.loss(&data(2, 4), Reduction::Mean).0.backward();
    assert_close(&gradients(parallel.model()), &gradients(&alone));
}

#[test]
fn a_step_that_could_train_nothing_is_an_error() {
    let mut parallel = DataParallel::new(net(0), cpus(2)).unwrap();
    let detached = parallel
        .backward(&data(0, 4), |_, net, shard| Ok(Loss::sum(net.forward(&shard.x).sum().detach())));
    assert!(detached.unwrap_err().to_string().contains("no trainable parameter"));
}

#[test]
fn no_conversion_passes_a_tensor_off_as_a_replicas() {
    let mut parallel = DataParallel::new(net(0), cpus(2)).unwrap();
    let error = parallel.infer(&data(0, 4), |_, _, _| {
        Ok(data(0, 2).x.convert::<Tensor<shape![Batch, 3], f64, _>>()?)
    });
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Device);
}

#[test]
fn missing_devices_are_an_error() {
    assert_eq!(DataParallel::new(net(0), cpus(0)).err().unwrap().kind(), ErrorKind::Invalid);
    let absent = DataParallel::new(net(0), [AnyDevice::Cpu(0), AnyDevice::Cuda(99)]);
    assert_eq!(absent.err().unwrap().kind(), ErrorKind::Unavailable);
}

#[test]
fn a_batch_that_requires_a_gradient_is_refused() {
    let mut parallel = DataParallel::new(net(0), cpus(2)).unwrap();
    let mut batch = data(0, 4);
    batch.x = batch.x.with_grad();
    assert_eq!(parallel.backward(&batch, loss(Reduction::Mean)).unwrap_err().path(), Some("x"));
}
