//! Training on several ranks, and losing one.

use std::{fs, path::Path, time::Duration};

use rustix::process::{Signal, getpid, kill_process};
use typetorch::ErrorKind;
use typetorch::nn::{BatchNorm2d, Dropout};
use typetorch::optim::{AdamW, Optimizer};
use typetorch::prelude::*;

use crate::model::{Reduction, assert_close, cpus, data, loss, net, weights};
use crate::state::images;
use typetorch_tests::launch::{by_hand, in_two_ranks, rank_folder, torchrun, two_launchers};

/// The rows of each step. Some leave a rank or a replica with none.
const SIZES: [usize; 6] = [13, 1, 8, 3, 5, 13];

/// The one training loop, which resumes from its last checkpoint.
fn train(folder: &Path, mut before_step: impl FnMut(&World, usize)) {
    let world = World::join().unwrap();
    let path = |steps: usize| folder.join(format!("{steps}.safetensors"));
    let mut model = net(world.rank()).erase_device();
    let mut optimizer = AdamW::new(&model, 0.05).unwrap();
    let done = (1..=SIZES.len()).rfind(|&steps| path(steps).exists()).unwrap_or(0);
    if done > 0 {
        (&mut model, &mut optimizer).load(path(done)).unwrap();
    }
    let mut parallel = DataParallel::new(model, cpus(2)).unwrap();
    for (step, &rows) in SIZES.iter().enumerate().skip(done) {
        before_step(&world, step);
        parallel
            .step(&mut optimizer, &world.shard(&data(step, rows)).unwrap(), loss(Reduction::Mean))
            .unwrap();
        world.save(&(parallel.model_mut(), &mut optimizer), path(step + 1)).unwrap();
    }
    fs::write(
        folder.join(format!("rank{}.json", world.rank())),
        serde_json::to_string(&bits(&weights(parallel.model()))).unwrap(),
    )
    .unwrap();
}

fn bits(values: &[f64]) -> Vec<u64> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn trained(folder: &Path, rank: usize) -> Vec<f64> {
    let bits: Vec<u64> =
        serde_json::from_slice(&fs::read(folder.join(format!("rank{rank}.json"))).unwrap())
            .unwrap();
    bits.into_iter().map(f64::from_bits).collect()
}

#[test]
fn torchrun_gives_the_one_device_result_also_after_a_rank_is_killed() {
    if let Some(folder) = rank_folder() {
        return train(&folder, |world, step| {
            if (world.rank(), step) == (1, 3) && fs::remove_file(folder.join("kill")).is_ok() {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
        });
    }
    let mut alone = net(0);
    let mut optimizer = AdamW::new(&alone, 0.05).unwrap();
    for (step, &rows) in SIZES.iter().enumerate() {
        alone.clear_gradients();
        alone.loss(&data(step, rows), Reduction::Mean).0.backward();
        optimizer.step(&mut alone).unwrap();
    }

    let [one, two, killed] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    train(one.path(), |world, _| assert_eq!(world.size(), 1));
    torchrun(two.path(), 0);
    fs::write(killed.path().join("kill"), "").unwrap();
    torchrun(killed.path(), 1);

    assert_close(&trained(one.path(), 0), &weights(&alone));
    assert_close(&trained(two.path(), 0), &weights(&alone));
    assert!(!killed.path().join("kill").exists());
    for (folder, rank) in [(&two, 1), (&killed, 0), (&killed, 1)] {
        assert_eq!(trained(folder.path(), rank), trained(two.path(), 0));
    }
}

#[test]
fn ranks_rejoin_though_their_launchers_count_restarts_apart() {
    if let Some(folder) = rank_folder() {
        let world = World::join_with_timeout(Duration::from_secs(60)).unwrap();
        if !folder.join("failed").exists() {
            world.sum([0.0]).unwrap();
            // The other launcher ends its rank while that is well, and so counts no restart.
            if world.rank() == 0 {
                std::thread::sleep(Duration::from_secs(120));
            }
            fs::write(folder.join("failed"), "").unwrap();
            panic!("on purpose");
        }
        let restarts: f64 = std::env::var("TORCHELASTIC_RESTART_COUNT").unwrap().parse().unwrap();
        return assert_eq!(world.sum([restarts, 1.0]), Ok([1.0, 2.0]));
    }
    let folder = tempfile::tempdir().unwrap();
    two_launchers(folder.path());
    assert!(folder.path().join("failed").exists());
}

/// Rank 1 does `vanish` before the second step, which must then fail on rank 0 and change nothing.
fn lose_a_rank(vanish: fn()) {
    if rank_folder().is_none() {
        let folder = tempfile::tempdir().unwrap();
        let [survivor, _lost] = by_hand(folder.path());
        return survivor.assert_passes();
    }
    let world = World::join_with_timeout(Duration::from_secs(10)).unwrap();
    let mut parallel = DataParallel::new(net(0), cpus(1)).unwrap();
    let mut optimizer = AdamW::new(parallel.model(), 0.05).unwrap();
    parallel.step(&mut optimizer, &data(0, 4), loss(Reduction::Mean)).unwrap();
    if world.rank() == 1 {
        vanish();
    }
    let before = weights(parallel.model());
    let error = parallel.step(&mut optimizer, &data(0, 4), loss(Reduction::Mean)).unwrap_err();
    assert!(
        error.kind() == ErrorKind::Replica && error.to_string().contains("lost another rank"),
        "{error}"
    );
    assert_eq!(weights(parallel.model()), before);
}

#[test]
fn a_dead_rank_is_an_error_on_the_others() {
    lose_a_rank(|| kill_process(getpid(), Signal::KILL).unwrap());
}

#[test]
fn a_silent_rank_is_an_error_after_the_timeout() {
    lose_a_rank(|| std::thread::sleep(Duration::from_secs(120)));
}

#[test]
fn ranks_refuse_models_that_differ_and_name_the_first_difference() {
    in_two_ranks(|world, _| {
        let model = |width| {
            [2, width, width]
                .map(|size| Parameter::new(Tensor::<AnyShape, f32, Cpu>::ones_sized([size], Cpu)))
        };
        let error = DataParallel::new(model(3 + world.rank()), cpus(1)).err().unwrap().to_string();
        assert!(
            error.contains(
                r#"rank 0 has "1", trainable f32 [3], rank 1 has "1", trainable f32 [4]"#
            ),
            "{error}"
        );

        let mut parallel = DataParallel::new(net(0), cpus(1)).unwrap();
        parallel.model_mut().freeze(["first.bias", "second.bias"][world.rank()]).unwrap();
        let error = parallel.backward(&data(0, 4), loss(Reduction::Mean)).unwrap_err().to_string();
        assert!(error.contains(r#"rank 0 has "first.bias", frozen"#), "{error}");
    });
}

#[test]
fn a_failure_on_one_rank_reaches_the_others_and_they_go_on() {
    in_two_ranks(|world, folder| {
        let mut parallel = DataParallel::new(net(0), cpus(1)).unwrap();
        let failed = parallel.backward(&data(0, 4), |device, net, shard| {
            assert!(world.rank() == 0, "bad shard");
            loss(Reduction::Mean)(device, net, shard)
        });
        assert!(failed.unwrap_err().to_string().contains("on cpu, panicked: bad shard"));
        assert!(world.save(parallel.model(), folder.join("absent/net.safetensors")).is_err());
        assert_eq!(world.sum([1.0, world.rank() as f64]).unwrap(), [2.0, 1.0]);
    });
}

#[test]
fn ranks_merge_statistics_and_unused_parameters_and_draw_their_own_masks() {
    in_two_ranks(|world, _| {
        let spare = || Parameter::new(Tensor::<(), f64, Cpu>::ones(Cpu));
        let model = || (BatchNorm2d::<2, Cpu, f64>::new(Cpu), spare(), spare());
        let mut parallel = DataParallel::new(model(), cpus(1)).unwrap();
        let ran =
            parallel.backward(&world.shard(&images(7)).unwrap(), |_, (norm, second, _), x| {
                let total = norm.forward(&x).sum();
                Ok(Loss::sum(if world.rank() == 1 { total + second } else { total }))
            });
        ran.unwrap();
        let (alone, (norm, second, none)) = (model().0, parallel.model());
        drop(alone.forward(&images(7)));
        assert_close(&norm.running_mean.to_vec(), &alone.running_mean.to_vec());
        assert!(second.grad().unwrap().item() == 1.0 && none.grad().is_none());

        // One seed gives the ranks their own masks, and yet the same draws outside the replicas.
        manual_seed(7);
        let x: Tensor<S2<1, 64>, f64, Cpu> = Tensor::rand(Cpu);
        let mut parallel = DataParallel::new(Dropout::new(0.5), cpus(1)).unwrap();
        let inside =
            parallel.infer(&x, |_, dropout, x| Ok(dropout.forward(&x))).unwrap().sum().item();
        let outside = Tensor::<(), f64, Cpu>::rand(Cpu).item();
        let [insides, outsides] = world.sum([inside, outside]).unwrap();
        assert!(insides != 2.0 * inside && outsides == 2.0 * outside);
    });
}
