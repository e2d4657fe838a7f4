//! Ranks stay on one model and in one call, or each gets an error.

use std::panic::{AssertUnwindSafe, catch_unwind};

use typetorch::optim::Sgd;
use typetorch::prelude::*;
use typetorch_tests::devices_but_mps;

use crate::model::{Reduction, assert_close, cpus, data, gradients, loss, net, weights};
use crate::writes::check_merges;
use typetorch_tests::launch::in_two_ranks;

#[test]
fn a_change_that_is_not_the_same_on_every_rank_is_an_error_until_it_is() {
    in_two_ranks(|world, folder| {
        let path = |seed: usize| folder.join(format!("{seed}-{}.safetensors", world.rank()));
        (0..3).for_each(|seed| net(seed).save(path(seed)).unwrap());
        let mut parallel = DataParallel::new(net(0), cpus(1)).unwrap();
        let mut optimizer = Sgd::new(parallel.model(), 0.1).unwrap();
        for change in 0..4 {
            match change {
                0 if world.rank() == 0 => parallel.model_mut().load(path(1)).unwrap(),
                1 => parallel.model_mut().load(path(1 + world.rank())).unwrap(),
                2 if world.rank() == 1 => parallel.model_mut().first.weight *= -1.0,
                3 => {
                    optimizer.set_learning_rate([0.1, 0.2][world.rank()]);
                    parallel.step(&mut optimizer, &data(0, 4), loss(Reduction::Mean)).unwrap();
                }
                _ => {}
            }
            for _ in 0..2 {
                let error =
                    parallel.backward(&data(0, 4), loss(Reduction::Mean)).unwrap_err().to_string();
                assert!(
                    error.contains("`first.weight`: ranks 0 and 1 have different values"),
                    "{error}"
                );
            }
            parallel.model_mut().load(path(0)).unwrap();
            parallel.backward(&data(0, 4), loss(Reduction::Mean)).unwrap();
        }
    });
}

#[test]
fn ranks_that_differ_by_rounding_take_rank_0s_values() {
    in_two_ranks(|world, _| {
        let mut parallel = DataParallel::new(net(0), cpus(1)).unwrap();
        parallel.model_mut().first.weight *= [1.0, 1.0 + f64::EPSILON][world.rank()];
        parallel.backward(&data(0, 4), loss(Reduction::Mean)).unwrap();
        assert_eq!(weights(parallel.model()), weights(&net(0)));
    });
}

#[test]
fn a_gradient_that_ranks_are_still_accumulating_cannot_be_read_clipped_or_stepped_on() {
    in_two_ranks(|world, _| {
        let (mut parallel, alone) = (DataParallel::new(net(0), cpus(2)).unwrap(), net(0));
        let mut optimizer = Sgd::new(parallel.model(), 0.1).unwrap();
        parallel.accumulate(&world.shard(&data(0, 5)).unwrap(), loss(Reduction::Sum)).unwrap();
        let read = catch_unwind(AssertUnwindSafe(|| parallel.model().first.weight.grad()));
        let errors = [
            *read.unwrap_err().downcast::<String>().unwrap(),
            parallel.model_mut().clip_gradient_norm(1.0).unwrap_err().to_string(),
            optimizer.step(parallel.model_mut()).unwrap_err().to_string(),
        ];
        assert!(errors.iter().all(|error| error.contains("give the last batch to")), "{errors:?}");

        parallel.backward(&world.shard(&data(1, 3)).unwrap(), loss(Reduction::Sum)).unwrap();
        for batch in [data(0, 5), data(1, 3)] {
            alone.loss(&batch, Reduction::Sum).0.backward();
        }
        assert_close(&gradients(parallel.model()), &gradients(&alone));

        parallel.accumulate(&data(0, 2), loss(Reduction::Sum)).unwrap();
        if world.rank() == 1 {
            parallel.model_mut().clear_gradients();
        }
        let error = parallel.backward(&data(0, 2), loss(Reduction::Sum)).unwrap_err();
        assert!(error.to_string().contains("accumulated different batches"), "{error}");
    });
}

#[test]
fn ranks_in_different_calls_each_get_an_error_that_names_both() {
    in_two_ranks(|world, folder| {
        let mut parallel = DataParallel::new(net(0), cpus(1)).unwrap();
        let mut step = |rows| parallel.backward(&data(0, rows), loss(Reduction::Mean)).map(drop);
        let own = world.share(65);
        let mut steps = own.clone().step_by(32).map(|start| step(32.min(own.end - start)));
        let error =
            steps.try_for_each(|stepped| stepped).and_then(|()| world.sum([1.0])).unwrap_err();
        let expected = "rank 0 is in `step` or `backward`, and rank 1 in `sum` of 1 values";
        assert!(error.to_string().contains(expected), "{error}");

        let errors = match world.rank() {
            0 => [world.sum([0.0; 40]).map(drop), world.save(&net(0), folder.join("net"))],
            _ => [world.sum([0.0; 41]).map(drop), DataParallel::new(net(0), cpus(1)).map(drop)],
        };
        assert!(
            errors.iter().all(|error| error
                .as_ref()
                .unwrap_err()
                .to_string()
                .contains("different calls"))
        );

        let batches = Vec::from_iter(world.batches(65, 32));
        assert_eq!(batches, [[0..32, 64..65], [32..64, 65..65]][world.rank()]);
        batches.iter().for_each(|batch| step(batch.len()).unwrap());
        assert_eq!(world.sum([1.0; 40]), Ok([2.0; 40]));
    });
}

#[test]
fn buffers_of_every_dtype_start_from_rank_0s() {
    in_two_ranks(|world, _| {
        use tch::Kind::{BFloat16, Bool, ComplexFloat, Float8e4m3fn, Int16, Uint8};
        let buffers = |value: usize| {
            let wide = tch::Tensor::from_slice(&[value as f32, 2.0, 0.0]);
            [Bool, Uint8, Int16, BFloat16, ComplexFloat, Float8e4m3fn]
                .map(|kind| wide.to_kind(kind))
        };
        let mut parallel = DataParallel::new((buffers(world.rank()), net(0)), cpus(1)).unwrap();
        let ran = parallel.backward(&data(0, 2), |device, (buffers, net), shard| {
            drop(buffers[2].get(1).fill_(7));
            loss(Reduction::Sum)(device, net, shard)
        });
        ran.unwrap();
        let found = parallel.model().0.each_ref().map(|buffer| buffer.to_kind(ComplexFloat).real());
        assert!(found.iter().all(|buffer| buffer.double_value(&[0]) == 0.0));
        assert_eq!(found[2].double_value(&[1]), 7.0);
    });
}

#[test]
fn ranks_merge_buffers_by_their_rules() {
    in_two_ranks(|_, _| check_merges(&cpus(1)).unwrap());
}

#[test]
fn ranks_with_the_same_numbers_in_other_places_or_with_other_signs_disagree() {
    let changes: [fn(&tch::Tensor) -> tch::Tensor; 3] =
        [|x| x.flip(1), |x| x.tr().contiguous(), |x| -x];
    in_two_ranks(|world, _| {
        for (device, change) in
            devices_but_mps().into_iter().flat_map(|device| changes.map(|change| (device, change)))
        {
            let values = Tensor::from_array([[1.0_f32, 2.0], [3.0, 4.0]], Cpu);
            let mut parallel = DataParallel::new(Parameter::new(values), [device]).unwrap();
            let written = parallel.model_mut().map_parameters(|_, weight| match world.rank() {
                0 => weight.clone(),
                _ => weight.map_tch(|x| Ok(change(x))).unwrap(),
            });
            let rows = written.map(|()| Tensor::<(Batch,), f32, _>::ones_sized([1], Cpu)).unwrap();
            let outcome = parallel.backward(&rows, |_, weight, _| Ok(Loss::sum(weight.sum())));
            assert!(outcome.unwrap_err().to_string().contains("have different values"));
        }
    });
}
