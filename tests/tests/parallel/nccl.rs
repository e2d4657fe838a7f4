//! NCCL between cards, and what happens without it.

use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};
use typetorch::prelude::*;
use typetorch::{DeviceReport, ErrorKind};
use typetorch_tests::process::alone_with;
use typetorch_tests::simulator::Simulator;
use typetorch_tests::{cards, skip};

use crate::model::{Reduction, assert_close, data, gradients, loss, net};
use typetorch_tests::launch::{by_hand, in_ranks, own_device, rank_folder};

const WARNING: &str = "since NCCL cannot be used";

/// Checks the gradient of two runners on `devices` against one device's.
fn check(devices: &[AnyDevice]) {
    let alone = net(0);
    alone.loss(&data(0, 13), Reduction::Mean).0.backward();
    for _ in 0..2 {
        let mut parallel = DataParallel::new(net(0), devices).unwrap();
        parallel
            .backward(&parallel.world().shard(&data(0, 13)).unwrap(), loss(Reduction::Mean))
            .unwrap();
        assert_close(&gradients(parallel.model()), &gradients(&alone));
    }
}

/// With real cards, this is the check of the real NCCL. One card makes a group of one.
#[test]
fn nccl_sums_over_all_cards() {
    if cards().is_empty() {
        return skip("NCCL: no GPU is present");
    }
    let messages = alone_with(&[], || {
        let report = DeviceReport::probe();
        assert!(
            report.to_string().contains(&format!("NCCL {} works", report.nccl.unwrap().unwrap()))
        );
        check(&cards());
    });
    assert!(messages.is_none_or(|messages| !messages.contains(WARNING)));
}

#[test]
fn ranks_use_nccl_if_each_has_a_card() {
    if cards().is_empty() {
        return skip("NCCL: no GPU is present");
    }
    let is_shared = cards().len() < 2 && Simulator::find().is_none();
    for messages in in_ranks([2, 2], &[], |world, _| check(&[own_device(world)])) {
        assert_eq!(messages.matches(WARNING).count(), usize::from(is_shared), "{messages}");
    }
}

const FAULTS: [(&str, &str); 3] =
    [("old", "older than"), ("broken", "NCCL: "), ("wrong", "a trial sum")];

#[test]
fn replicas_do_without_an_nccl_that_fails_and_warn_once() {
    if Simulator::find().is_none() {
        return skip("a failing NCCL: it needs the simulated cards");
    }
    for (fault, cause) in FAULTS {
        let messages = alone_with(&[("SIM_NCCL", fault), ("SIM_CUDA_DEVICES", "3")], || {
            check(&cards());
            assert!(DeviceReport::probe().to_string().contains("by slower copies"));
        });
        let Some(messages) = messages else { return };
        assert!(messages.matches(WARNING).count() == 1 && messages.contains(cause), "{messages}");
    }
}

#[test]
fn ranks_do_without_an_nccl_that_fails_on_one_or_that_refuses_a_shared_card() {
    if Simulator::find().is_none() {
        return skip("a failing NCCL: it needs the simulated cards");
    }
    for (fault, cause) in FAULTS.into_iter().chain([("shared", "NCCL: ")]) {
        let all = in_ranks([2, 2], &[("FAULT", fault)], |world, _| {
            let fault = std::env::var("FAULT").unwrap();
            if world.rank() == 1 {
                // SAFETY: no other thread of this process reads the environment.
                unsafe { std::env::set_var("SIM_NCCL", &fault) };
            }
            check(&[if fault == "shared" { AnyDevice::Cuda(0) } else { own_device(world) }]);
        });
        if all.is_empty() {
            return;
        }
        assert!(
            all.iter().all(|one| one.matches(WARNING).count() == 1 && one.contains(cause)),
            "{all:?}"
        );
    }
}

/// Rank 1 does `vanish` between its forward and its backward pass.
fn lose_a_rank(options: &ParallelOptions, vanish: fn()) {
    if rank_folder().is_none() {
        let folder = tempfile::tempdir().unwrap();
        let [survivor, _lost] = by_hand(folder.path());
        return survivor.assert_passes();
    }
    let world = World::join_with_timeout(Duration::from_secs(10)).unwrap();
    let mut parallel = DataParallel::new_with(net(0), [own_device(&world)], options).unwrap();
    parallel.backward(&data(0, 4), loss(Reduction::Mean)).unwrap();
    let outcome = parallel.backward(&data(0, 4), |device, net, shard| {
        (world.rank() == 1).then(vanish);
        loss(Reduction::Mean)(device, net, shard)
    });
    let error = outcome.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Replica && error.to_string().contains("lost another rank"),
        "{error}"
    );
    assert!(gradients(parallel.model()).is_empty());
}

#[test]
fn a_rank_that_dies_in_a_step_is_an_error_on_the_others() {
    lose_a_rank(&ParallelOptions::new(), || kill_process(getpid(), Signal::KILL).unwrap());
}

#[test]
fn a_rank_that_falls_silent_in_a_sharded_step_is_an_error_after_the_timeout() {
    lose_a_rank(&ParallelOptions::new().shard_optimizer_state(), || {
        std::thread::sleep(Duration::from_secs(120))
    });
}
