//! Buckets that are summed while the backward pass goes on.

use std::time::{Duration, Instant};

use typetorch::nn::Linear;
use typetorch::optim::Sgd;
use typetorch::prelude::*;
use typetorch::{Failure, Replica};
use typetorch_tests::process::alone_with;
use typetorch_tests::simulator::Simulator;
use typetorch_tests::{cards, devices_but_mps, skip};

use crate::model::{Reduction, data, gradients, loss, net};
use typetorch_tests::launch::{in_two_ranks, own_device};

type Layers<D> = Vec<Stage<Linear<16, 16, D>>>;
type Rows<D> = Tensor<shape![Batch, 16], f32, D>;

/// Eight layers with a bucket each.
fn runner(devices: &[AnyDevice]) -> DataParallel<Layers<AnyDevice>> {
    let layers = Vec::from_iter((0..8).map(|_| Stage::new(Linear::<16, 16, Cpu>::new(Cpu))));
    DataParallel::new_with(layers, devices, &ParallelOptions::new().bucket_size(2048)).unwrap()
}

fn all_layers<'id>(
    _: Replica<'id>,
    layers: &Layers<Replica<'id>>,
    mut x: Rows<Replica<'id>>,
) -> Result<Loss, Failure> {
    for layer in layers {
        x = layer.run(&x, |layer, x| layer.forward(x).tanh())?;
    }
    Ok(Loss::mean(x.square().mean(), x.size(Batch)))
}

/// The simulator's counts of a step after two others.
fn counts<const N: usize>(
    devices: &[AnyDevice],
    names: [&std::ffi::CStr; N],
) -> Option<[usize; N]> {
    let Some(simulator) = Simulator::find() else {
        skip("counting exchanges: it needs the simulated cards");
        return None;
    };
    let (mut parallel, x) = (runner(devices), Rows::randn_sized([12, 16], Cpu));
    let mut optimizer = Sgd::new(parallel.model(), 0.1).unwrap();
    for _ in 0..3 {
        simulator.reset_counters();
        parallel.step(&mut optimizer, &x, all_layers).unwrap();
    }
    Some(names.map(|name| simulator.count(name)))
}

#[test]
fn a_usual_step_on_ranks_has_its_buckets_and_one_wait() {
    in_two_ranks(|world, _| {
        let found = counts(&[own_device(world)], [c"nccl_calls", c"waits", c"downloads"]);
        assert!(found.is_none_or(|found| found == [8, 1, 1]), "{found:?}");
    });
}

#[test]
fn a_step_on_replicas_has_its_buckets_both_ways_and_one_wait_for_each_card() {
    alone_with(&[("SIM_CUDA_DEVICES", "3")], || {
        let found = counts(&cards(), [c"nccl_calls", c"waits", c"peer_copies"]);
        assert!(found.is_none_or(|found| found == [2 * 8 * 3, 3, 0]), "{found:?}");
    });
}

#[test]
fn without_nccl_replicas_exchange_a_copy_for_each_bucket() {
    alone_with(&[("SIM_CUDA_DEVICES", "3"), ("SIM_NCCL", "old")], || {
        let found = counts(&cards(), [c"nccl_calls", c"waits", c"peer_copies"]);
        assert!(found.is_none_or(|found| found == [0, 3, 2 * 8 * 2]), "{found:?}");
    });
}

#[test]
fn the_later_layers_buckets_have_left_when_the_first_layers_backward_pass_begins() {
    in_two_ranks(|world, _| {
        let Some(simulator) = Simulator::find() else {
            return skip("overlap: it needs the simulated cards");
        };
        static SEEN: std::sync::Mutex<Vec<usize>> = std::sync::Mutex::new(Vec::new());
        let (mut parallel, x) = (runner(&[own_device(world)]), Rows::randn_sized([12, 16], Cpu));
        parallel.model_mut().part_mut("0").unwrap().recompute_stages(true).unwrap();
        for _ in 0..2 {
            simulator.reset_counters();
            // The last layer is not used, which the first step finds out.
            let passed = parallel.backward(&x, |_, layers, x| {
                let x = layers[0].run(&x, move |layer, x| {
                    SEEN.lock().unwrap().push(simulator.count(c"nccl_calls"));
                    layer.forward(x)
                })?;
                let x = layers[1..7]
                    .iter()
                    .try_fold(x, |x, layer| layer.run(&x, |layer, x| layer.forward(x)))?;
                Ok(Loss::mean(x.square().mean(), 12))
            });
            passed.unwrap();
        }
        assert_eq!(SEEN.lock().unwrap()[2..], [0, 7]);
        assert!(
            parallel
                .model()
                .part("7")
                .unwrap()
                .flatten_parameters()
                .iter()
                .all(|unused| unused.grad().is_none())
        );
    });
}

#[test]
fn a_rank_that_is_in_another_call_recalls_those_in_a_usual_step() {
    in_two_ranks(|world, _| {
        let mut parallel = DataParallel::new(net(0), [own_device(world)]).unwrap();
        let mut step = || parallel.backward(&data(0, 4), loss(Reduction::Mean));
        let first = step().and(step()).unwrap();
        for stepping in [0, 1] {
            let start = Instant::now();
            let outcome = if world.rank() == stepping {
                step().map(drop)
            } else {
                world.sum([1.0]).map(drop)
            };
            let error = outcome.unwrap_err().to_string();
            assert!(
                error.contains("`step` or `backward`") && error.contains("`sum` of 1"),
                "{error}"
            );
            assert!(start.elapsed() < Duration::from_secs(50), "it waited for the timeout");
            assert_eq!([step().unwrap(), step().unwrap()], [first; 2]);
        }
        // A rank that is only slow is not taken for one of those.
        std::thread::sleep(Duration::from_millis(700 * world.rank() as u64));
        world.sum([1.0]).unwrap();
        std::thread::sleep(Duration::from_millis(700 * world.rank() as u64));
        assert_eq!(step().unwrap(), first);
    });
}

#[test]
fn a_gradient_that_autograd_still_needs_is_not_summed_in_place() {
    in_two_ranks(|world, _| {
        let model = [(); 3].map(|()| Parameter::<S1<32>, f64, Cpu>::new(Tensor::ones(Cpu)));
        let mut parallel = DataParallel::new_with(
            model,
            [own_device(world)],
            &ParallelOptions::new().bucket_size(0),
        )
        .unwrap();
        let x = Tensor::<shape![Batch, 32], f64, _>::ones_sized([1, 32], Cpu);
        // All three get views of one tensor.
        let passed = parallel.backward(&x, |_, weights, x| {
            let rows = weights.iter().map(|weight| weight.reshape(to![Batch, 32]));
            Ok(Loss::mean(rows.fold(x, |sum, row| sum + row).square().sum(), 3))
        });
        passed.unwrap();
        assert_eq!(gradients(parallel.model()), [8.0; 96]);
    });
}

#[test]
fn buckets_travel_as_bf16_on_request() {
    in_two_ranks(|world, _| {
        for options in [ParallelOptions::new(), ParallelOptions::new().shard_optimizer_state()] {
            let run = |options: ParallelOptions, device| {
                let mut parallel = DataParallel::new_with(net(0), [device], &options).unwrap();
                let loss =
                    parallel.backward(&data(world.rank(), 4), loss(Reduction::Mean)).unwrap();
                (loss, gradients(parallel.model()))
            };
            for device in [devices_but_mps()[0], own_device(world)] {
                let (exact, rounded) =
                    (run(options.clone(), device), run(options.clone().bf16_buckets(), device));
                let is_rounded = |(a, b): (&f64, &f64)| {
                    f64::from(bf16::from_f64(*b)) == *b && (a - b).abs() < 0.03
                };
                assert!(exact.0 == rounded.0 && !exact.1.is_empty());
                assert!(exact.1.iter().zip(&rounded.1).all(is_rounded), "{exact:?} {rounded:?}");
            }
        }
    });
}
