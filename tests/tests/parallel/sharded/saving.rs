//! Checkpoints of a sharded run, and restarts from them.

use std::{fs, path::Path, time::Duration};

use rustix::process::{Signal, getpid, kill_process};
use typetorch::checkpoint::SaveOptions;
use typetorch::optim::AdamW;
use typetorch::prelude::*;

use super::model::{SIZES, drawn, loss, net, rows, stage_by_stage, trained_alone};
use crate::model::{assert_close, weights};
use typetorch_tests::launch::{by_hand_with, in_ranks, own_device, rank_folder, two_launchers};

#[derive(Parameters)]
struct State {
    optimizer: AdamW,
    random: RngState,
    #[typetorch(stored)]
    steps: usize,
}

#[derive(Clone, Copy)]
enum Moment {
    Step,
    Save,
}

/// Goes on from the run in `folder` up to the step `end`, and calls `during` in each step and before each save.
fn train(folder: &Path, end: usize, during: impl Fn(Moment, usize) + Sync) {
    let world = World::join_with_timeout(Duration::from_secs(60)).unwrap();
    let mut parallel =
        DataParallel::new_with(net(world.rank()), [AnyDevice::Cpu(0)], &stage_by_stage()).unwrap();
    let optimizer = AdamW::new(parallel.model(), 0.05).unwrap();
    let (mut state, path) = (State { optimizer, random: RngState, steps: 0 }, folder.join("run"));
    if path.exists() {
        (parallel.model_mut(), &mut state).load(&path).unwrap();
    }
    for (step, &count) in SIZES.iter().enumerate().take(end).skip(state.steps) {
        let shard = world.shard(&rows(step, count)).unwrap();
        let stepped = parallel.step(&mut state.optimizer, &shard, |device, net, x| {
            let loss = loss(device, net, x);
            during(Moment::Step, step);
            loss
        });
        stepped.unwrap();
        state.steps += 1;
        during(Moment::Save, step);
        world.save(&(parallel.model(), &state), &path).unwrap();
    }
}

fn saved_weights(folder: &Path) -> Vec<f64> {
    let mut model = (net(9),);
    Checkpoint::open(folder.join("run")).unwrap().ignore("1").load(&mut model).unwrap();
    weights(&model)
}

#[test]
fn a_run_resumes_on_any_number_of_ranks_and_on_one_device() {
    if let Some(folder) = rank_folder() {
        return train(&folder, std::env::var("END").unwrap().parse().unwrap(), |_, _| {});
    }
    let folder = tempfile::tempdir().unwrap();
    let on = |ranks, end| {
        by_hand_with(folder.path(), ranks, ranks, &[("END", end)])
            .into_iter()
            .for_each(|rank| rank.assert_passes())
    };
    on(3, "2");
    assert_eq!(fs::read_dir(folder.path().join("run")).unwrap().count(), 3 + 1);
    on(2, "3");
    on(1, "5");
    on(2, "6");
    assert_close(&saved_weights(folder.path()), &weights(&trained_alone(6).0));
}

#[test]
fn a_job_on_two_machines_outlives_kills_in_a_step_and_in_saves() {
    if let Some(folder) = rank_folder() {
        let is_chosen = std::env::var("RANK").unwrap() == "1";
        return train(&folder, 6, |moment, step| match moment {
            Moment::Step
                if is_chosen && fs::remove_file(folder.join(format!("step {step}"))).is_ok() =>
            {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
            // The system kills the rank once it has written this much of its file.
            Moment::Save
                if is_chosen && fs::remove_file(folder.join(format!("save {step}"))).is_ok() =>
            {
                use rustix::process::{Resource, Rlimit, setrlimit};
                for (resource, most) in [(Resource::Core, 0), (Resource::Fsize, 3000)] {
                    setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })
                        .unwrap();
                }
            }
            _ => {}
        });
    }
    let [calm, stormy] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    by_hand_with(calm.path(), 2, 2, &[]).into_iter().for_each(|rank| rank.assert_passes());
    let kills = ["save 0", "step 2", "save 4"].map(|name| stormy.path().join(name));
    kills.iter().for_each(|kill| fs::write(kill, "").unwrap());
    two_launchers(stormy.path());
    assert!(!kills.iter().any(|kill| kill.exists()));
    assert_eq!(saved_weights(stormy.path()), saved_weights(calm.path()));
    assert_eq!(fs::read_dir(stormy.path()).unwrap().count(), 1);
    assert_eq!(fs::read_dir(stormy.path().join("run")).unwrap().count(), 2 + 1);
}

#[test]
fn an_outline_is_loaded_or_drawn_straight_into_its_shards() {
    in_ranks([2, 2], &[], |world, folder| {
        let (path, devices) = (folder.join("net.safetensors"), [own_device(world)]);
        let whole = |model| {
            weights(
                &DataParallel::new_with(model, devices, &stage_by_stage())
                    .unwrap()
                    .whole_model(Cpu)
                    .unwrap(),
            )
        };
        world.save(&net(3), &path).unwrap();
        // By habit, only rank 0 may have loaded it.
        for loads in [true, world.rank() == 0] {
            let mut model = outline(drawn);
            loads.then(|| model.load(&path).unwrap());
            assert_eq!(whole(model), weights(&net(3)));
        }
        for seed in [0, world.rank()] {
            manual_seed(seed as u64);
            let model = outline(drawn);
            manual_seed(0);
            assert_eq!(whole(model), weights(&outline(drawn).to_device(CpuN::<1>).unwrap()));
        }
    });
}

#[test]
fn a_sharded_save_takes_the_usual_options_and_an_older_optimizer() {
    in_ranks([2, 2], &[], |world, folder| {
        let (model, mut optimizer) = trained_alone(2);
        let mut parallel =
            DataParallel::new_with(model, [AnyDevice::Cpu(0)], &stage_by_stage()).unwrap();
        parallel.step(&mut optimizer, &world.shard(&rows(2, SIZES[2])).unwrap(), loss).unwrap();
        let (expected, their_optimizer) = trained_alone(3);
        for name in ["folder", "file.safetensors"] {
            let path = folder.join(name);
            world.save(&optimizer, &path).unwrap();
            let keys = Checkpoint::open(&path).unwrap().tensors().len();
            assert_eq!(keys, their_optimizer.tensor_table().unwrap().len());

            // One rank alone has this tensor.
            let options =
                SaveOptions::new().only("blocks.1.up.weight").add_prefix("model").dtype::<f32>();
            world.save_with(parallel.model(), &path, &options).unwrap();
            let found: Tensor = Checkpoint::open(&path)
                .unwrap()
                .tensor("model.blocks.1.up.weight", AnyDevice::Cpu(0))
                .unwrap();
            let part = expected.part("blocks.1.up.weight").unwrap();
            let near = |(a, b): (f64, f64)| (a - b).abs() < 1e-6;
            assert!(found.cast::<f64>().to_vec().into_iter().zip(weights(&part)).all(near));
        }
    });
}
