//! Work on more than one stream.

use typetorch::nn::Linear;
use typetorch::optim::Sgd;
use typetorch::prelude::*;
use typetorch::tch::Kind::Float;

use crate::support::{HOST, MIB, assert_same, put, random, simulated, zeros_like};

/// Models that take each route: many tensors, a few small tensors, with gaps, and overlapping.
fn models(device: AnyDevice) -> [Vec<tch::Tensor>; 4] {
    manual_seed(0);
    let table = |rows| random(&[rows, 64], Float).to(device.into());
    let shared = table(64);
    [
        (0..20).map(table).collect(),
        vec![table(1)],
        vec![table(64).narrow(1, 0, 9)],
        vec![shared.narrow(1, 0, 3), shared.narrow(1, 2, 3)],
    ]
}

#[test]
fn a_move_has_finished_when_it_returns() {
    simulated(|simulator, [first, second]| {
        for (from, to) in [(HOST, first), (first, first), (first, second)] {
            for (model, expected) in models(from).iter().zip(models(HOST)) {
                let moved = model.to_device(to)?;
                simulator.on_another_stream(to, || assert_same(&moved, to, &expected));
            }
        }
        Ok(())
    });
}

#[test]
fn a_load_has_finished_when_it_returns() {
    simulated(|simulator, [card]| {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.safetensors");
        for model in [vec![random(&[5, 7], Float)], vec![random(&[5, 7], Float).tr()]] {
            model.save(&path)?;
            let mut loaded = zeros_like(&model, card, Float);
            loaded.load(&path)?;
            simulator.on_another_stream(card, || assert_same(&loaded, card, &model));
        }
        Ok(())
    });
}

#[test]
fn a_move_follows_the_kernels_on_the_callers_stream() {
    simulated(|simulator, [first, second]| {
        let model = &models(HOST)[0];
        let doubled = |model: &[tch::Tensor]| Vec::from_iter(model.iter().map(|x| x * 2));
        for to in [HOST, first, second] {
            let moved = simulator
                .on_another_stream(first, || doubled(&put(model, first, Float)).to_device(to))?;
            assert_same(&moved, to, &doubled(model));
        }
        Ok(())
    });
}

#[test]
fn a_moved_tensor_that_is_recorded_on_a_stream_outlasts_that_streams_work() {
    simulated(|simulator, [card]| {
        type Route = fn(Vec<tch::Tensor>, AnyDevice) -> typetorch::Result<Vec<tch::Tensor>>;
        let routes: [Route; 2] = [
            |model, card| model.to_device(card),
            |model, card| [model].into_iter().prefetch_to(card).next().unwrap(),
        ];
        let model = &models(HOST)[0];
        for route in routes {
            let moved = route(put(model, HOST, Float), card)?;
            let doubled = simulator.on_another_stream(card, || {
                simulator.record_stream(&moved[7]);
                &moved[7] * 2
            });
            drop(moved);
            // This would take the freed memory, and overwrite it.
            route(zeros_like(model, HOST, Float), card)?;
            simulator.on_another_stream(card, || assert_same(&[doubled], card, &[&model[7] * 2]));
        }
        Ok(())
    });
}

/// Batch `index` of a source: images and labels, with `elements` in each image.
fn batch(index: i64, elements: i64) -> (tch::Tensor, tch::Tensor) {
    let images = tch::Tensor::full([4, elements + 1], index, tch::kind::FLOAT_CPU);
    (images.narrow(1, 0, elements), tch::Tensor::full([4], index, tch::kind::INT64_CPU))
}

#[test]
fn prefetched_batches_arrive_while_the_consumers_kernels_are_still_queued() {
    simulated(|simulator, [card]| {
        for (elements, consumer_has_a_stream) in [(8, false), (MIB, false), (8, true)] {
            let consume = || -> anyhow::Result<()> {
                simulator.reset_counters();
                let mut sums = Vec::new();
                for batch in (0..12).map(move |index| batch(index, elements)).prefetch_to(card) {
                    let (images, labels) = batch?;
                    sums.push(images.mean(Float) + labels.sum(Float));
                }
                assert_eq!(simulator.count(c"kernels_run"), 0, "a copy waited for the kernels");
                // The batches have been dropped, and their memory must not have been reused yet.
                let sums: Vec<_> = sums.iter().map(|sum| sum.int64_value(&[])).collect();
                assert_eq!(sums, Vec::from_iter((0..12).map(|index| 5 * index)));
                Ok(())
            };
            if consumer_has_a_stream {
                simulator.on_another_stream(card, consume)
            } else {
                consume()
            }?;
        }
        Ok(())
    });
}

#[test]
fn replicas_keep_in_order_with_a_caller_on_another_stream() {
    simulated(|simulator, [first, second]| {
        let train = |devices: &[AnyDevice]| -> anyhow::Result<_> {
            manual_seed(3);
            let mut parallel = DataParallel::new(Linear::<3, 2, Cpu, f64>::new(Cpu), devices)?;
            let mut optimizer = Sgd::new(parallel.model(), 0.1)?;
            let x = Tensor::<S2<9, 3>, f64, _>::randn(Cpu).to_device(devices[0])?;
            for _ in 0..3 {
                parallel.step(&mut optimizer, &(&x * 2.0), |_, layer, x| {
                    Ok(Loss::mean(layer.forward(&x).square().mean(), x.size(Batch)))
                })?;
            }
            Ok(parallel.infer(&x, |_, layer, x| Ok(layer.forward(&x)))?.to_vec())
        };
        let expected = train(&[HOST])?;
        for devices in [[first, second], [first, first], [first, HOST], [HOST, first]] {
            let found = simulator.on_another_stream(first, || train(&devices))?;
            let close = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-12);
            assert!(close, "on {devices:?}");
        }
        Ok(())
    });
}
