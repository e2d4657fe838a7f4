//! What a sharded model cannot do is an error, and never a part of the answer.

use typetorch::nn::Linear;
use typetorch::optim::AdamW;
use typetorch::prelude::*;

use super::model::{IN_ORDER, loss, net, rows, stage_by_stage};
use crate::model::cpus;
use typetorch_tests::launch::{in_ranks, in_two_ranks};

#[track_caller]
fn assert_says<T>(outcome: typetorch::Result<T>, text: &str) {
    let error = outcome.err().expect("an error").to_string();
    assert!(error.contains(text), "{error}");
}

#[test]
fn one_rank_cannot_save_copy_or_step_what_it_does_not_have() {
    in_two_ranks(|_, folder| {
        let mut parallel = DataParallel::new_with(net(0), cpus(1), &stage_by_stage()).unwrap();
        let mut optimizer = AdamW::new(parallel.model(), 0.05).unwrap();
        parallel.step(&mut optimizer, &rows(0, 4), loss).unwrap();
        let path = folder.join("part.safetensors");
        assert_says(parallel.model().save(&path), "save with `World::save`");
        assert_says(optimizer.save(&path), "save with `World::save`");
        assert!(!path.exists());
        assert_says(parallel.model().to_device(Cpu), "`whole_model`");

        let mut whole = parallel.whole_model(Cpu).unwrap();
        whole.loss(&rows(0, 4), &IN_ORDER).unwrap().backward();
        assert_says(optimizer.step(&mut whole), "is on another rank");
        assert_says(
            DataParallel::new_with(parallel.into_model(), cpus(1), &stage_by_stage()),
            "another rank has",
        );
    });
}

/// A handle, a view or a snapshot of the first parameter of `model`.
fn kept(model: &impl Parameters, way: usize) -> (String, Tensor) {
    let (path, weight) = model.named_parameters().swap_remove(0);
    let tensor = weight.as_tch();
    let kept =
        [tensor.shallow_clone(), tensor.narrow(0, 0, 1), tensor.detach()].into_iter().nth(way);
    (path, Tensor::from_tch(kept.unwrap()).unwrap())
}

#[test]
fn a_handle_from_before_sharding_over_ranks_is_refused_and_keeps_its_values() {
    in_two_ranks(|_, _| {
        for way in 0..3 {
            let model = net(0);
            let (path, handle) = kept(&model, way);
            let refused = DataParallel::new_with(model, cpus(1), &stage_by_stage());
            assert_says(refused, &format!("`{path}`: sharding replaces this tensor"));
            assert!(handle.as_tch().equal(kept(&net(0), way).1.as_tch()));
        }
    });
}

#[test]
fn a_handle_from_before_sharding_over_replicas_follows_or_is_refused() {
    for device in typetorch_tests::devices_but_mps() {
        let model = net(0);
        let (_, handle) = kept(&model, 0);
        let sharded = DataParallel::new_with(model, [device; 2], &stage_by_stage());
        if device != AnyDevice::Cpu(0) {
            assert_says(sharded, "sharding replaces this tensor");
            continue;
        }
        let mut parallel = sharded.unwrap();
        let mut optimizer = AdamW::new(parallel.model(), 0.05).unwrap();
        parallel.step(&mut optimizer, &rows(0, 4), loss).unwrap();
        assert!(handle.as_tch().equal(kept(parallel.model(), 0).1.as_tch()));
        assert!(!handle.as_tch().equal(kept(&net(0), 0).1.as_tch()));
    }
}

#[test]
fn a_stages_weight_cannot_be_read_outside_it_and_the_ranks_go_on() {
    in_two_ranks(|_, _| {
        let mut parallel = DataParallel::new_with(net(0), cpus(1), &stage_by_stage()).unwrap();
        let penalised = parallel.backward(&rows(0, 4), |_, net, x| {
            let squares = net
                .flatten_parameters()
                .iter()
                .map(|weight| weight.cast::<f64>().square().sum().item())
                .sum::<f64>();
            Ok(Loss::mean(net.loss(&x, &IN_ORDER)? + squares, 4))
        });
        assert_says(penalised, "only while its stage runs");
        assert!(parallel.backward(&rows(0, 4), loss).unwrap() > 0.0);
    });
}

#[test]
fn ranks_in_a_step_and_in_inference_are_told_so() {
    in_two_ranks(|world, _| {
        let mut parallel = DataParallel::new_with(net(0), cpus(1), &stage_by_stage()).unwrap();
        let before = parallel.backward(&rows(0, 4), loss).unwrap();
        let outcome = match world.rank() {
            0 => parallel.infer(&rows(0, 4), |_, net, x| net.forward(&x, &IN_ORDER)).map(drop),
            _ => parallel.backward(&rows(0, 4), loss).map(drop),
        };
        assert_says(outcome, "rank 0 is in `infer`");
        assert_eq!(parallel.backward(&rows(0, 4), loss).unwrap(), before);
    });
}

#[test]
fn options_that_cannot_work_say_why() {
    in_two_ranks(|world, _| {
        let new = |devices, options| {
            DataParallel::new_with(Linear::<2, 2, Cpu>::new(Cpu), cpus(devices), &options)
        };
        let options = ParallelOptions::new;
        assert_says(new(1, options().shard_stages()), "no stage to shard");
        assert_says(new(2, options().shard_optimizer_state()), "one device in each");
        assert_says(new(1, options().within_machines()), "needs `shard_stages`");
        assert_says(
            new(1, if world.rank() == 0 { options().bf16_buckets() } else { options() }),
            "bf16: true",
        );
    });
}

#[test]
fn machines_whose_shards_have_come_apart_are_an_error() {
    in_ranks([4, 2], &[], |world, folder| {
        let path = folder.join("other.safetensors");
        world.save(&net(1), &path).unwrap();
        let mut parallel =
            DataParallel::new_with(net(0), cpus(1), &stage_by_stage().within_machines()).unwrap();
        parallel.backward(&rows(0, 4), loss).unwrap();
        for mut weight in
            parallel.model().flatten_parameters().into_iter().filter(|_| world.rank() == 3)
        {
            // Those of another rank refuse.
            _ = weight.as_tch().data().f_zero_().map(|_| weight *= 2.0);
        }
        assert_says(parallel.backward(&rows(0, 4), loss), "ranks 1 and 3 have different values");
        if world.rank() == 3 {
            parallel.model_mut().load(&path).unwrap();
        }
        assert_says(parallel.backward(&rows(0, 4), loss), "loaded or stepped it differently");
    });
}
