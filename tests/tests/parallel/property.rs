//! Random sequences of `DataParallel`'s calls, beside one device that runs the same sequence.

use std::cell::RefCell;

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use typetorch::optim::Sgd;
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::{devices_but_mps, seeded};

use crate::model::wave;
use typetorch_tests::launch::in_two_ranks;

type Rows<D> = Tensor<shape![Batch, 3], f64, D>;

#[derive(ToDevice, Parameters)]
struct Net<D: Device> {
    weights: Vec<Parameter<S2<3, 3>, AnyDType, D>>,
    #[typetorch(merge = "sum")]
    rows_seen: RefCell<Tensor<(), i64, D>>,
}

#[derive(Clone, Debug)]
struct Design {
    /// Each weight's dtype and layout.
    weights: Vec<(Kind, u8)>,
    /// The last weight is used twice.
    tied: bool,
    mean: bool,
    bucket_bytes: usize,
}

impl Design {
    /// `turn` changes the layouts, and not the values.
    fn build(&self, seed: usize, turn: usize) -> Net<Cpu> {
        let weight = |(index, &(kind, layout)): (usize, &(Kind, u8))| {
            let empty = |sizes: [i64; 2]| tch::Tensor::zeros(sizes, (kind, tch::Device::Cpu));
            let mut weight = match (usize::from(layout) + turn) % 4 {
                0 => empty([3, 3]),
                1 => empty([3, 3]).tr(),
                2 => empty([3, 7]).narrow(1, 2, 3),
                _ => empty([3, 7]).narrow(1, 2, 3).tr(),
            };
            weight.copy_(&tch::Tensor::from_slice(&wave(seed + index, 9)).view([3, 3]));
            Parameter::new(Tensor::from_tch(weight).unwrap())
        };
        let mut weights: Vec<_> = self.weights.iter().enumerate().map(weight).collect();
        weights.extend(weights.last().filter(|_| self.tied).map(Parameter::tied));
        Net { weights, rows_seen: RefCell::new(Tensor::zeros(Cpu)) }
    }

    fn tolerance(&self) -> f64 {
        let of = |&(kind, _): &(Kind, u8)| match kind {
            Kind::Double => 1e-10,
            Kind::Float => 1e-4,
            Kind::Half => 2e-2,
            _ => 1e-1,
        };
        self.weights.iter().map(of).fold(0.0, f64::max)
    }
}

impl<D: Device> Net<D> {
    fn forward(&self, x: &Rows<D>) -> Rows<D> {
        self.weights.iter().fold(x.detach(), |x, weight| x.matmul(&weight.cast::<f64>()).tanh())
    }

    fn summed_loss(&self, x: &Rows<D>) -> Tensor<(), f64, D> {
        *self.rows_seen.borrow_mut() += x.size(Batch) as i64;
        (self.forward(x) - x).square().sum() / 8.0
    }
}

#[derive(Clone, Copy, Debug)]
enum Call {
    Step(usize),
    /// `backward`, a clip, and the optimizer's own step.
    ClippedStep(usize),
    Accumulate(usize),
    Infer(usize),
    Clear,
    Load(usize),
    SetFrozen(usize, bool),
    WriteThroughKeptHandle(usize),
    /// A step in which the replica with the last row fails, or panics.
    Fail(usize, bool),
}

fn calls() -> impl Strategy<Value = Call> {
    prop_oneof![
        3 => (0..9usize).prop_map(Call::Step),
        1 => (1..9usize).prop_map(Call::ClippedStep),
        4 => (0..9usize).prop_map(Call::Accumulate),
        2 => (0..9usize).prop_map(Call::Infer),
        1 => Just(Call::Clear),
        1 => (0..9usize).prop_map(Call::Load),
        2 => (1..4usize, any::<bool>()).prop_map(|(index, frozen)| Call::SetFrozen(index, frozen)),
        2 => (0..4usize).prop_map(Call::WriteThroughKeptHandle),
        1 => (1..9usize, any::<bool>()).prop_map(|(rows, panics)| Call::Fail(rows, panics)),
    ]
}

/// Plain training on one device. Until a step, the model has the gradient of the sum over rows.
struct Reference {
    net: Net<Cpu>,
    optimizer: Sgd,
    rows: usize,
    /// Which weights were frozen at the last call that ran the model.
    frozen: Vec<bool>,
}

impl Reference {
    fn clear(&mut self) {
        self.net.clear_gradients();
        self.rows = 0;
    }

    /// Whether a freeze has spoilt the accumulation, which is then an error.
    fn is_spoilt(&mut self) -> bool {
        let now = self.net.weights.iter().map(Parameter::is_frozen).collect();
        let spoilt = std::mem::replace(&mut self.frozen, now) != self.frozen && self.rows > 0;
        if spoilt {
            self.clear();
        }
        spoilt
    }

    fn accumulate(&mut self, x: &Rows<Cpu>) {
        if x.numel() > 0 {
            self.net.summed_loss(x).backward();
            self.rows += x.size(Batch);
        }
    }

    fn step(&mut self, mean: bool, max_norm: Option<f64>) {
        if self.rows > 0 {
            for gradient in self.net.flatten_parameters().iter().filter_map(|weight| weight.grad())
            {
                drop(gradient.into_tch().g_div_scalar_(if mean { self.rows as i64 } else { 1 }));
            }
            max_norm.map(|max_norm| self.net.clip_gradient_norm(max_norm).unwrap());
            self.optimizer.step(&mut self.net).unwrap();
        }
        self.clear();
    }
}

fn close(found: &Tensor, expected: &Tensor, tolerance: f64) -> bool {
    let [found, expected] = [found, expected].map(|x| x.cast::<f64>().to_vec());
    let near = |(a, b): (&f64, &f64)| (a - b).abs() <= tolerance * (1.0 + b.abs());
    found.len() == expected.len() && found.iter().zip(&expected).all(near)
}

fn check(design: &Design, devices: &[AnyDevice], calls: &[Call]) -> Result<(), TestCaseError> {
    let (world, folder) = (World::join()?, tempfile::tempdir()?);
    let options = ParallelOptions::new().bucket_size(design.bucket_bytes);
    let mut parallel =
        DataParallel::new_with(design.build(world.rank(), world.rank()), devices, &options)?;
    let sgd = Sgd::builder(0.05).momentum(0.5);
    let (net, mut optimizer) = (design.build(0, 0), sgd.build(parallel.model())?);
    let frozen = vec![false; net.weights.len()];
    let mut reference = Reference { optimizer: sgd.build(&net)?, net, rows: 0, frozen };
    let mut kept = parallel.model().flatten_parameters();
    let (mean, tolerance) = (design.mean, design.tolerance());

    for (number, &call) in calls.iter().enumerate() {
        let batch =
            |rows| Rows::<Cpu>::from_slice_sized([rows, 3], &wave(number, rows * 3), Cpu).unwrap();
        match call {
            Call::Clear => {
                parallel.model_mut().clear_gradients();
                reference.clear();
            }
            Call::Load(seed) => {
                let path = folder.path().join("net.safetensors");
                design.build(seed, 0).save(&path)?;
                parallel.model_mut().load(&path)?;
                reference.net.load(&path)?;
            }
            Call::SetFrozen(index, frozen) if index < kept.len() => {
                let path = format!("weights.{index}");
                match frozen {
                    true => parallel.model_mut().freeze(&path).and(reference.net.freeze(&path))?,
                    false => {
                        parallel.model_mut().unfreeze(&path).and(reference.net.unfreeze(&path))?
                    }
                }
            }
            Call::WriteThroughKeptHandle(index) if index < kept.len() => {
                kept[index] *= -0.5;
                reference.net.weights[index] *= -0.5;
            }
            Call::SetFrozen(..) | Call::WriteThroughKeptHandle(_) => {}
            Call::Infer(rows) => {
                let found = parallel.infer(&batch(rows), |_, net, x| Ok(net.forward(&x)));
                prop_assert_eq!(found.is_err(), reference.is_spoilt(), "{:?}", found);
                let expected = reference.net.forward(&batch(rows)).erase();
                prop_assert!(found.map_or(true, |found| close(
                    &found.erase(),
                    &expected,
                    tolerance
                )));
            }
            Call::Step(rows)
            | Call::ClippedStep(rows)
            | Call::Accumulate(rows)
            | Call::Fail(rows, _) => {
                let (x, last) = (batch(rows), wave(number, rows * 3).pop());
                let loss =
                    crate::model::closure::<Net<AnyDevice>, Rows<AnyDevice>, _>(|_, net, x| {
                        let summed = net.summed_loss(&x);
                        if let (Call::Fail(_, panics), true) = (call, x.to_vec().pop() == last) {
                            assert!(!panics, "on purpose");
                            return Err("on purpose".into());
                        }
                        let rows = x.size(Batch);
                        Ok(if mean {
                            Loss::mean(summed / rows as f64, rows)
                        } else {
                            Loss::sum(summed)
                        })
                    });
                let shard = world.shard(&x)?;
                let outcome = match call {
                    Call::Accumulate(_) => parallel.accumulate(&shard, loss),
                    Call::ClippedStep(_) => parallel.backward(&shard, loss).and_then(|loss| {
                        parallel.model_mut().clip_gradient_norm(0.25)?;
                        optimizer.step(parallel.model_mut()).map(|()| loss)
                    }),
                    _ => parallel.step(&mut optimizer, &shard, loss),
                };
                let fails = reference.is_spoilt() | matches!(call, Call::Fail(..));
                prop_assert_eq!(outcome.is_err(), fails, "{:?}", outcome);
                if fails {
                    reference.clear();
                } else {
                    reference.accumulate(&x);
                    if !matches!(call, Call::Accumulate(_)) {
                        reference.step(mean, matches!(call, Call::ClippedStep(_)).then_some(0.25));
                    }
                }
            }
        }

        let divisor = if mean { reference.rows.max(1) as f64 } else { 1.0 };
        for (found, expected) in kept.iter().zip(reference.net.flatten_parameters()) {
            prop_assert!(close(found, &expected, tolerance), "after call {}: {:?}", number, found);
            if let Some(expected) = expected.grad().filter(|_| world.size() == 1) {
                let agrees = found
                    .grad()
                    .is_some_and(|found| close(&found, &(expected / divisor), tolerance));
                prop_assert!(agrees, "the gradient after call {}", number);
            }
        }
        prop_assert_eq!(
            parallel.model().rows_seen.borrow().item(),
            reference.net.rows_seen.borrow().item()
        );
    }
    Ok(())
}

fn run(cases: u32) {
    let kinds = [Kind::Double, Kind::Double, Kind::Double, Kind::Float, Kind::Half, Kind::BFloat16];
    let weights = prop::collection::vec((prop::sample::select(kinds.to_vec()), 0..4u8), 1..4);
    let design = (weights, any::<bool>(), any::<bool>(), prop::sample::select(&[0, 256, 1 << 20]));
    let design = design.prop_map(|(weights, tied, mean, bucket_bytes)| Design {
        weights,
        tied,
        mean,
        bucket_bytes,
    });
    let devices = prop::collection::vec(prop::sample::select(devices_but_mps()), 1..4);
    let strategy = (design, devices, prop::collection::vec(calls(), 1..16));
    let outcome = TestRunner::new(seeded(cases))
        .run(&strategy, |(design, devices, calls)| check(&design, &devices, &calls));
    outcome.unwrap();
}

#[test]
fn any_sequence_of_calls_gives_one_devices_results() {
    run(150);
}

#[test]
fn any_sequence_of_calls_gives_one_devices_results_on_two_ranks() {
    in_two_ranks(|_, _| run(40));
}
