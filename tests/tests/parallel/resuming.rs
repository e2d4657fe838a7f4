//! Three steps, a new process and three more equal six, bit for bit.

use std::{env, fs, path::Path, process::Command};

use anyhow::Result;
use typetorch::nn::Dropout;
use typetorch::optim::{AdamW, LossScaler};
use typetorch::prelude::*;
use typetorch_tests::{commands::succeed, devices_but_mps};

use crate::model::{Net, data, net};
use typetorch_tests::launch::{Running, as_rank, by_hand, in_two_ranks, rank_folder};

#[derive(Parameters)]
struct State {
    optimizer: AdamW,
    scaler: LossScaler,
    random: RngState,
    #[typetorch(stored)]
    step: usize,
}

/// Trains until the step that the folder's `until` has, from its checkpoint if it has one.
fn train(folder: &Path) -> Result<()> {
    let (world, path) = (World::join()?, folder.join("run.safetensors"));
    manual_seed(world.rank() as u64);
    let model = (Stage::recomputed(net(0)), Dropout::new(0.5));
    let mut parallel = DataParallel::new(model, devices_but_mps())?;
    let (optimizer, scaler) =
        (AdamW::new(parallel.model(), 0.05)?, LossScaler::new().growth_interval(2));
    let mut state = State { optimizer, scaler, random: RngState, step: 0 };
    if path.exists() {
        (parallel.model_mut(), &mut state).load(&path)?;
    }
    while state.step < fs::read_to_string(folder.join("until"))?.parse()? {
        let x = world.shard(&data(state.step, 20).x)?;
        parallel.backward(&(&x + x.randn_like()), |_, (net, dropout), x| {
            let y = net.run((&x, dropout), |net: &Net<_>, (x, dropout)| {
                net.forward(&dropout.forward(x))
            })?;
            Ok(Loss::mean(y.square().mean(), x.numel()).scaled(&state.scaler))
        })?;
        state.scaler.step(&mut state.optimizer, parallel.model_mut())?;
        state.step += 1;
    }
    Ok(world.save(&(parallel.model(), &state), path)?)
}

fn compare(start: impl Fn(&Path)) -> Result<()> {
    if let Some(folder) = rank_folder() {
        return train(&folder);
    }
    let result = |stops: &[&str]| -> Result<_> {
        let folder = tempfile::tempdir()?;
        for stop in stops {
            fs::write(folder.path().join("until"), stop)?;
            start(folder.path());
        }
        Ok(fs::read(folder.path().join("run.safetensors"))?)
    };
    assert!(result(&["3", "6"])? == result(&["6"])?);
    Ok(())
}

#[test]
fn on_replicas() -> Result<()> {
    compare(|folder| drop(succeed(as_rank(&mut Command::new(env::current_exe().unwrap()), folder))))
}

#[test]
fn on_two_ranks_with_seeds_of_their_own() -> Result<()> {
    compare(|folder| by_hand(folder).into_iter().for_each(Running::assert_passes))
}

#[test]
fn a_file_of_one_rank_alone_gives_no_other_its_generators() {
    in_two_ranks(|world, folder| {
        let path = folder.join("random.safetensors");
        if world.rank() == 0 {
            RngState.save(&path).unwrap();
        }
        world.sum([0.0]).unwrap();
        let refused =
            RngState.load(&path).is_err_and(|error| error.to_string().contains("`World::save`"));
        assert_eq!(refused, world.rank() == 1);
    });
}
