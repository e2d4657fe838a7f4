//! Random sequences of calls on a sharded model, beside one device that runs the same sequence.

use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use typetorch::Failure;
use typetorch::optim::{AdamW, Sgd};
use typetorch::prelude::*;
use typetorch_tests::{devices_but_mps, seeded};

use super::model::{
    BLOCKS, IN_ORDER, Net, Rows, SIZES, loss, net, rows, stage_by_stage, trained_alone,
};
use crate::model::{assert_close, closure, weights};
use typetorch_tests::launch::{in_ranks, own_device};

#[derive(Clone, Debug)]
enum Route {
    InOrder,
    /// Blocks may be left out, repeated and out of order.
    Other(Vec<usize>),
    /// Each row has a pass and a route of its own, so ranks differ.
    ByRow,
}

impl Route {
    fn summed_loss<D: Device>(
        &self,
        net: &Net<D>,
        x: &Rows<D>,
    ) -> Result<Tensor<(), f64, D>, Failure> {
        let count = x.size(Batch);
        let route = match self {
            Self::InOrder => &IN_ORDER[..],
            Self::Other(route) => route,
            Self::ByRow => {
                let one = |row: &[f64]| {
                    let route = Vec::from_iter((0..BLOCKS).rev().filter(|&block| row[block] > 0.0));
                    net.loss(&Rows::from_slice_sized([1, 5], row, x.device())?, &route)
                };
                return x.to_vec().chunks(5).map(one).reduce(|a, b| Ok(a? + b?)).unwrap();
            }
        };
        Ok(net.loss(x, route)? * count as f64)
    }
}

#[derive(Clone, Debug)]
enum Call {
    /// A step of batches with these rows, which may be clipped.
    Step(Vec<(usize, Route)>, bool),
    Infer(usize, Vec<usize>),
    /// The rank or replica with the last row fails between two stages.
    Fail(usize),
    SetFrozen(&'static str, bool),
    Recompute(bool),
    /// To a folder, or else to a file.
    Save(bool),
    Load,
}

fn calls() -> impl Strategy<Value = Call> {
    let blocks = || prop::collection::vec(0..BLOCKS, 0..6);
    let route = prop_oneof![6 => Just(Route::InOrder), 1 => blocks().prop_map(Route::Other), 1 => Just(Route::ByRow)];
    let paths = prop::sample::select(&["blocks.1", "blocks.2.up", "first", "gain"][..]);
    prop_oneof![
        8 => (prop::collection::vec((0..9usize, route), 1..3), any::<bool>()).prop_map(|(batches, clips)| Call::Step(batches, clips)),
        2 => (0..5usize, blocks()).prop_map(|(rows, route)| Call::Infer(rows, route)),
        1 => (1..9usize).prop_map(Call::Fail),
        1 => (paths, any::<bool>()).prop_map(|(path, frozen)| Call::SetFrozen(path, frozen)),
        1 => any::<bool>().prop_map(Call::Recompute),
        1 => any::<bool>().prop_map(Call::Save),
        1 => Just(Call::Load),
    ]
}

fn set_frozen(model: &mut impl Parameters, path: &str, frozen: bool) {
    if frozen { model.freeze(path) } else { model.unfreeze(path) }.unwrap();
}

fn check(
    options: &ParallelOptions,
    frozen: bool,
    devices: &[AnyDevice],
    calls: &[Call],
    folder: &Path,
) -> Result<(), TestCaseError> {
    let world = World::join()?;
    let [mut model, mut alone] = [world.rank(), 0].map(net);
    for model in [&mut model, &mut alone] {
        ["blocks.1", "gain"].into_iter().for_each(|path| set_frozen(model, path, frozen));
    }
    let mut parallel = DataParallel::new_with(model, devices, options)?;
    let sgd = Sgd::builder(0.05).momentum(0.5);
    let (mut optimizer, mut reference) = (sgd.build(parallel.model())?, sgd.build(&alone)?);
    let mut saved = None;

    for (number, call) in calls.iter().enumerate() {
        match call {
            Call::Step(batches, clips) => {
                let (total, mut found, mut expected) =
                    (batches.iter().map(|batch| batch.0).sum::<usize>(), 0.0, 0.0);
                alone.clear_gradients();
                for (index, (count, route)) in batches.iter().enumerate() {
                    let x = rows(number + index, *count);
                    let loss = closure::<Net<AnyDevice>, Rows<AnyDevice>, _>(|_, net, x| {
                        Ok(Loss::mean(
                            route.summed_loss(net, &x)? / x.size(Batch) as f64,
                            x.size(Batch),
                        ))
                    });
                    found = match index + 1 == batches.len() {
                        true => parallel.backward(&world.shard(&x)?, loss)?,
                        false => parallel.accumulate(&world.shard(&x)?, loss)?,
                    };
                    if *count > 0 {
                        let loss = route.summed_loss(&alone, &x).unwrap() / total as f64;
                        loss.backward();
                        expected += loss.item();
                    }
                }
                assert_close(&[found], &[expected]);
                if total > 0 && *clips {
                    assert_close(
                        &[parallel.model_mut().clip_gradient_norm(0.25)?],
                        &[alone.clip_gradient_norm(0.25)?],
                    );
                }
                if total > 0 {
                    optimizer.step(parallel.model_mut()).and(reference.step(&mut alone))?;
                }
            }
            Call::Infer(count, route) => {
                let x = world.shard(&rows(number, *count))?.into_device(Cpu).unwrap();
                let found = parallel.infer(&x, |_, net, x| net.forward(&x, route))?;
                assert_close(&found.to_vec(), &alone.forward(&x, route).unwrap().to_vec());
            }
            Call::Fail(count) => {
                let x = rows(number, *count);
                let last = x.to_vec().pop();
                let failed = parallel.step(&mut optimizer, &world.shard(&x)?, |_, net, x| {
                    let route = if x.to_vec().pop() == last { [0, 1, BLOCKS, 3] } else { IN_ORDER };
                    Ok(Loss::mean(net.loss(&x, &route)?, x.size(Batch)))
                });
                prop_assert!(failed.unwrap_err().to_string().contains("on purpose"));
            }
            &Call::SetFrozen(path, frozen) => {
                set_frozen(parallel.model_mut(), path, frozen);
                set_frozen(&mut alone, path, frozen);
            }
            &Call::Recompute(on) => parallel.model_mut().recompute_stages(on)?,
            &Call::Save(to_folder) => {
                let path = folder.join(if to_folder { "run" } else { "run.safetensors" });
                world.save(&(parallel.model(), &optimizer), &path)?;
                saved = Some(path);
            }
            // One device takes the same file, whose values the comparison after a save has vouched for.
            Call::Load => {
                if let Some(path) = &saved {
                    (parallel.model_mut(), &mut optimizer).load(path)?;
                    (&mut alone, &mut reference).load(path)?;
                }
            }
        }
        assert_close(&weights(&parallel.whole_model(Cpu)?), &weights(&alone));
        if let (Call::Save(_), Some(path)) = (call, &saved) {
            let mut loaded = (net(9), sgd.build(&alone)?);
            loaded.load(path)?;
            let values = |table: Vec<typetorch::tree::TensorEntry>| {
                Vec::from_iter(table.iter().flat_map(|row| row.tensor().cast::<f64>().to_vec()))
            };
            assert_close(
                &values(loaded.tensor_table()?),
                &values((&alone, &reference).tensor_table()?),
            );
        }
    }
    Ok(())
}

fn run(
    cases: u32,
    devices: impl Strategy<Value = Vec<AnyDevice>>,
    within_machines: bool,
    folder: &Path,
) {
    let options =
        (prop::bool::weighted(0.75), prop::sample::select(&[0, 0, 512, 1 << 13, 1 << 24]))
            .prop_map(move |(stages, bytes)| {
                let options = ParallelOptions::new().bucket_size(bytes);
                let options =
                    if stages { options.shard_stages() } else { options.shard_optimizer_state() };
                if within_machines { options.within_machines() } else { options }
            });
    let strategy = (options, any::<bool>(), devices, prop::collection::vec(calls(), 1..12));
    // Ranks would shrink apart.
    let config = ProptestConfig { max_shrink_iters: 0, ..seeded(cases) };
    let outcome = TestRunner::new(config).run(&strategy, |(options, frozen, devices, calls)| {
        check(&options, frozen, &devices, &calls, folder)
    });
    outcome.unwrap();
}

/// On the CPU, and on cards if there are any.
fn on_ranks(ranks: [usize; 2], cases: u32) {
    in_ranks(ranks, &[], |world, folder| {
        let devices = prop::sample::select(vec![vec![AnyDevice::Cpu(0)], vec![own_device(world)]]);
        run(cases, devices, ranks[0] != ranks[1], folder);
    });
}

#[test]
fn a_model_that_is_sharded_over_replicas_gives_one_devices_results() {
    let devices = prop::collection::vec(prop::sample::select(devices_but_mps()), 1..4);
    let cards = Just(devices_but_mps().into_iter().rev().take(3).collect());
    run(40, prop_oneof![devices, cards], false, tempfile::tempdir().unwrap().path());
}

#[test]
fn a_model_that_is_sharded_over_two_ranks_gives_one_devices_results() {
    on_ranks([2, 2], 30);
}

#[test]
fn a_model_that_is_sharded_over_three_ranks_gives_one_devices_results() {
    on_ranks([3, 3], 10);
}

#[test]
fn two_machines_of_two_ranks_give_one_devices_results() {
    on_ranks([4, 2], 8);
}

#[test]
fn two_machines_that_shard_over_their_devices_give_one_devices_results() {
    in_ranks([2, 1], &[], |world, folder| {
        run(10, Just(vec![own_device(world), AnyDevice::Cpu(1)]), true, folder);
    });
}

/// Nothing here waits between a step's writes and the next one's reads.
#[test]
fn steps_in_a_row_read_each_others_weights() {
    let devices = Vec::from_iter(devices_but_mps().into_iter().rev().take(3));
    let mut parallel = DataParallel::new_with(net(0), devices, &stage_by_stage()).unwrap();
    let mut optimizer = AdamW::new(parallel.model(), 0.05).unwrap();
    for (step, &count) in SIZES.iter().enumerate() {
        parallel.step(&mut optimizer, &rows(step, count), loss).unwrap();
    }
    assert_close(&weights(parallel.model()), &weights(&trained_alone(SIZES.len()).0));
}
