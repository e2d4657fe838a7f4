//! Stages and calls that are written as for one device.

use typetorch::nn::{Linear, LoraLinear};
use typetorch::optim::{AdamW, Sgd};
use typetorch::prelude::*;
use typetorch_tests::launch::{in_two_ranks, own_device};

use super::model::{Rows, loss, net, rows, stage_by_stage};
use crate::model::{assert_close, weights};

type Layer<D> = Linear<5, 5, D, f64>;
type Stages<D> = [Stage<(Layer<D>, Layer<D>)>; 4];

/// Results that are views of each other, one that leaves through `&mut`, one that is an input, and a stage that
/// runs another. The second layer of each is not used, but for the last stage's.
fn forward<D: Device>(
    [a, b, c, d]: &Stages<D>,
    x: &Rows<D>,
) -> typetorch::Result<Tensor<(), f64, D>> {
    let (y, mut view) = a.run(x, |(layer, _), x| {
        let y = layer.forward(x);
        let view = y.narrow(Batch, 0, y.size(Batch));
        (y, view)
    })?;
    drop(y.as_tch().shallow_clone().relu_());
    b.run(&mut view, |(layer, _), x| *x = layer.forward(x).tanh())?;
    let (y, same) = c.run(view, |(layer, _), x| (layer.forward(&x), x))?;
    let z = c.try_run((&(y * same), d), |(outer, _), (x, d)| {
        d.run(&outer.forward(x), |(first, second), x| second.forward(&first.forward(x)))
    })?;
    Ok(z.square().mean())
}

#[test]
fn results_may_be_views_inputs_and_written_inputs() {
    in_two_ranks(|world, _| {
        for (options, recomputes) in
            [(stage_by_stage(), false), (stage_by_stage(), true), (ParallelOptions::new(), true)]
        {
            manual_seed(0);
            let mut alone: Stages<Cpu> =
                [(); 4].map(|()| Stage::new((Linear::new(Cpu), Linear::new(Cpu))));
            let mut parallel = DataParallel::new_with(
                alone.to_device(Cpu).unwrap(),
                [own_device(world)],
                &options,
            )
            .unwrap();
            parallel.model_mut().part_mut("3").unwrap().recompute_stages(recomputes).unwrap();
            parallel.model_mut().part_mut("2").unwrap().recompute_stages(recomputes).unwrap();
            let mut optimizers =
                [Sgd::new(&alone, 0.5).unwrap(), Sgd::new(parallel.model(), 0.5).unwrap()];
            for step in 0..3 {
                alone.clear_gradients();
                forward(&alone, &rows(step, 5)).unwrap().backward();
                optimizers[0].step(&mut alone).unwrap();
                let shard = world.shard(&rows(step, 5)).unwrap();
                let stepped = parallel.step(&mut optimizers[1], &shard, |_, stages, x| {
                    Ok(Loss::mean(forward(stages, &x)?, x.size(Batch)))
                });
                stepped.unwrap();
            }
            assert_close(&weights(&parallel.whole_model(Cpu).unwrap()), &weights(&alone));
        }
    });
}

#[test]
fn a_load_a_rate_or_a_step_on_one_rank_alone_is_an_error() {
    in_two_ranks(|world, folder| {
        let path = folder.join("run.1");
        for case in ["model", "optimizer", "rate", "step"] {
            let mut parallel =
                DataParallel::new_with(net(0), [own_device(world)], &stage_by_stage()).unwrap();
            let mut optimizer = AdamW::new(parallel.model(), 0.05).unwrap();
            parallel.step(&mut optimizer, &rows(0, 4), loss).unwrap();
            world.save(&(parallel.model(), &optimizer), &path).unwrap();
            let file = || Checkpoint::open(&path).unwrap();
            match case {
                _ if world.rank() > 0 => {}
                "model" => file().ignore("1").strip_prefix("0").load(parallel.model_mut()).unwrap(),
                "optimizer" => file().ignore("0").strip_prefix("1").load(&mut optimizer).unwrap(),
                "rate" => optimizer.set_learning_rate(0.01),
                _ => optimizer.step(parallel.model_mut()).unwrap(),
            }
            let error = (0..2)
                .find_map(|_| parallel.step(&mut optimizer, &rows(0, 4), loss).err())
                .expect(case);
            assert!(
                error.path().is_some()
                    && error.to_string().contains("loaded or stepped it differently"),
                "{error}"
            );

            let mut optimizer = AdamW::new(parallel.model(), 0.05).unwrap();
            (parallel.model_mut(), &mut optimizer).load(&path).unwrap();
            assert!((0..2).all(|_| parallel.step(&mut optimizer, &rows(0, 4), loss).is_ok()));
        }
        assert!(path.is_dir());
    });
}

#[test]
fn an_average_is_sharded_like_its_model() {
    in_two_ranks(|world, _| {
        let [mut average, model] = [0, 1].map(|seed| {
            DataParallel::new_with(net(seed), [own_device(world)], &stage_by_stage()).unwrap()
        });
        let mut expected = net(0);
        average
            .model_mut()
            .lerp_towards(model.model(), 0.25)
            .and(expected.lerp_towards(&net(1), 0.25))
            .unwrap();
        assert_close(&weights(&average.whole_model(Cpu).unwrap()), &weights(&expected));
    });
}

/// Adds adapters to a model that is on `devices` already, and trains them.
fn adapted(
    devices: &[AnyDevice],
    options: &ParallelOptions,
) -> DataParallel<[Stage<LoraLinear<5, 5, AnyDevice, f64>>; 3]> {
    manual_seed(0);
    let model = [(); 3].map(|()| Stage::new(LoraLinear::from(Layer::new(Cpu))));
    let mut parallel = DataParallel::new_with(model, devices, options).unwrap();
    let add =
        |_: &str, layer: &mut LoraLinear<5, 5, AnyDevice, f64>| layer.add_adapter(2, 4.0, 0.0);
    parallel.model_mut().freeze("").and_then(|()| parallel.model_mut().visit_modules(add)).unwrap();
    parallel
        .model_mut()
        .part_mut("**.lora_A")
        .unwrap()
        .map_parameters(|_, old| old.ones_like())
        .unwrap();
    let mut optimizer = Sgd::new(parallel.model(), 0.1).unwrap();
    for step in 0..3 {
        let shard = parallel.world().shard(&rows(step, 7)).unwrap();
        let stepped = parallel.step(&mut optimizer, &shard, |_, layers, x| {
            let y = layers
                .iter()
                .try_fold(x, |x, layer| layer.run(&x, |layer, x| layer.forward(x).tanh()))?;
            Ok(Loss::mean(y.square().mean(), y.size(Batch)))
        });
        stepped.unwrap();
    }
    parallel
}

#[test]
fn adapters_can_be_added_after_sharding_over_ranks() {
    in_two_ranks(|world, _| {
        let [sharded, whole] = [stage_by_stage(), ParallelOptions::new()]
            .map(|options| adapted(&[own_device(world)], &options));
        assert_close(&weights(&sharded.whole_model(Cpu).unwrap()), &weights(whole.model()));
    });
}

#[test]
fn adapters_can_be_added_and_merged_after_sharding_over_replicas() {
    typetorch_tests::process::alone(|| {
        let devices = Vec::from_iter(typetorch_tests::devices_but_mps().into_iter().rev().take(3));
        let [sharded, whole] = [stage_by_stage(), ParallelOptions::new()].map(|options| {
            let model = adapted(&devices, &options).into_model();
            let mut model = DataParallel::new_with(model, &devices, &options).unwrap().into_model();
            model
                .visit_modules(|_, layer: &mut LoraLinear<5, 5, AnyDevice, f64>| layer.merge())
                .unwrap();
            weights(&model)
        });
        assert_close(&sharded, &whole);
    });
}
