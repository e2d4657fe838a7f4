//! Unused parameters, running statistics, dropout, threads, and changes to the model between steps.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Mutex;

use typetorch::nn::{BatchNorm2d, Dropout};
use typetorch::optim::AdamW;
use typetorch::prelude::*;
use typetorch_tests::devices_but_mps;

use crate::model::{Reduction, assert_close, cpus, data, gradients, loss, net, wave, weights};

fn ones() -> Parameter<S1<2>, f64, Cpu> {
    Parameter::new(Tensor::ones(Cpu))
}

#[test]
fn a_parameter_that_no_replica_used_is_untouched_and_one_that_any_used_is_updated() {
    let mut parallel = DataParallel::new([ones(), ones(), ones()], cpus(2)).unwrap();
    let mut optimizer = AdamW::builder(0.1).weight_decay(0.5).build(parallel.model()).unwrap();
    for _ in 0..2 {
        let current = weights(parallel.model());
        let stepped = parallel.step(&mut optimizer, &data(0, 4), |device, model, _| {
            assert_eq!(weights(model), current);
            let second = device.to_any() == AnyDevice::Cpu(1);
            Ok(Loss::sum(if second { (&model[0] + &model[1]).sum() } else { model[0].sum() }))
        });
        stepped.unwrap();
    }
    let [all, one, none] = parallel.model();
    assert_eq!(
        (all.grad().unwrap().to_vec(), one.grad().unwrap().to_vec()),
        (vec![2.0; 2], vec![1.0; 2])
    );
    assert!(one.to_vec()[0] < 1.0 && none.grad().is_none() && none.to_vec() == [1.0; 2]);
}

pub type Images<D> = Tensor<shape![Batch, 2, 2, 2], f64, D>;

pub fn images(rows: usize) -> Images<Cpu> {
    Tensor::from_slice_sized([rows, 2, 2, 2], &wave(3, rows * 8), Cpu).unwrap()
}

#[test]
fn running_statistics_from_every_replica_count_by_their_rows() {
    let norm = || BatchNorm2d::<2, Cpu, f64>::new(Cpu);
    let mut parallel = DataParallel::new(norm(), devices_but_mps()).unwrap();
    parallel.backward(&images(7), |_, norm, x| Ok(Loss::sum(norm.forward(&x).sum()))).unwrap();

    // The rows' weighted mean of means is the whole batch's mean.
    let alone = norm();
    drop(alone.forward(&images(7)));
    assert_close(&parallel.model().running_mean.to_vec(), &alone.running_mean.to_vec());
    assert_eq!(parallel.model().num_batches_tracked.item(), 1);

    drop(parallel.infer(&images(7), |_, norm, x| Ok(norm.forward(&x))).unwrap());
    assert_eq!(parallel.model().num_batches_tracked.item(), 1);
}

#[test]
fn two_forwards_and_one_backward_work_with_running_statistics() {
    let mut parallel = DataParallel::new(BatchNorm2d::<2, Cpu, f64>::new(Cpu), cpus(2)).unwrap();
    for step in 1..=2 {
        parallel
            .backward(&images(6), |_, norm, x| {
                Ok(Loss::sum((norm.forward(&x) * norm.forward(&x)).sum()))
            })
            .unwrap();
        assert_eq!(parallel.model().num_batches_tracked.item(), 2 * step);
    }
}

#[test]
fn constant_buffers_stay_exact_replaced_ones_merge_and_caches_are_left_alone() {
    #[derive(ToDevice)]
    struct Model<D: Device> {
        weight: Parameter<S1<2>, f64, D>,
        mask: Tensor<S1<3>, f64, D>,
        level: RefCell<Tensor<(), f64, D>>,
        #[typetorch(transient)]
        cache: RefCell<Vec<Tensor<(), f64, D>>>,
    }
    let mask = [f64::NEG_INFINITY, 0.1, 1e300];
    let model = Model {
        weight: ones(),
        mask: Tensor::from_array(mask, Cpu),
        level: RefCell::new(Tensor::full(f64::INFINITY, Cpu)),
        cache: RefCell::default(),
    };
    let mut parallel = DataParallel::new(model, cpus(3)).unwrap();
    let batch = data(0, 7);
    let ran = parallel.backward(&batch, |_, model, shard| {
        model.cache.borrow_mut().push(shard.x.sum());
        *model.level.borrow_mut() = shard.x.mean();
        Ok(Loss::sum(model.weight.sum()))
    });
    ran.unwrap();
    let model = parallel.model();
    assert_close(&[model.level.borrow().item()], &[batch.x.mean().item()]);
    assert_eq!((model.mask.to_vec(), model.cache.borrow().len()), (mask.to_vec(), 0));
}

#[test]
fn replicas_draw_different_dropout_masks_and_follow_the_models_mode() {
    let all = [devices_but_mps(), devices_but_mps()].concat();
    let mut parallel = DataParallel::new(Dropout::new(0.5), &all).unwrap();
    let x: Tensor<shape![Batch, 64], f32, Cpu> = Tensor::ones_sized([all.len(), 64], Cpu);
    let masks = |parallel: &mut DataParallel<Dropout>| {
        let dropped = parallel.infer(&x, |_, dropout, x| Ok(dropout.forward(&x))).unwrap();
        dropped.cast::<u8>().to_vec().chunks(64).map(<[u8]>::to_vec).collect::<HashSet<_>>()
    };
    assert_eq!(masks(&mut parallel).len(), all.len());
    parallel.model_mut().eval();
    assert_eq!(masks(&mut parallel), HashSet::from([vec![1; 64]]));
}

#[test]
fn replicas_follow_a_load_and_a_freeze() {
    let folder = tempfile::tempdir().unwrap();
    let (mut alone, path) = (net(5), folder.path().join("net.safetensors"));
    alone.save(&path).unwrap();
    let mut parallel = DataParallel::new(net(0), cpus(3)).unwrap();
    parallel.backward(&data(0, 5), loss(Reduction::Mean)).unwrap();

    parallel.model_mut().load(&path).unwrap();
    for frozen in ["first.bias", "second.bias"] {
        parallel.model_mut().freeze(frozen).unwrap();
        alone.freeze(frozen).unwrap();
        alone.clear_gradients();
        alone.loss(&data(0, 5), Reduction::Mean).0.backward();
        parallel.backward(&data(0, 5), loss(Reduction::Mean)).unwrap();
        assert_close(&gradients(parallel.model()), &gradients(&alone));
    }
}

#[test]
fn each_replica_keeps_its_thread_and_takes_a_share_of_the_cores() {
    let cores = tch::get_num_threads();
    let mut parallel = DataParallel::new(net(0), cpus(2)).unwrap();
    let seen = Mutex::new(HashSet::new());
    for _ in 0..3 {
        let ran = parallel.infer(&data(0, 4), |device, _, shard| {
            // A copy large enough to ask for threads.
            drop(Tensor::<S1<1_000_000>, f32, _>::ones(device).to_device(Cpu)?);
            seen.lock().unwrap().insert((
                device.to_any(),
                std::thread::current().id(),
                tch::get_num_threads(),
            ));
            Ok(shard.x)
        });
        drop(ran.unwrap());
    }
    let seen = seen.into_inner().unwrap();
    assert_eq!(seen.iter().map(|&(_, thread, _)| thread).collect::<HashSet<_>>().len(), 2);
    assert!(seen.len() == 2 && seen.iter().all(|&(.., threads)| threads == (cores / 2).max(1)));
    assert_eq!(tch::get_num_threads(), cores);
}
