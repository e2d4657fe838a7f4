//! Writes to the model reach the replicas, and the replicas' writes come back by a rule.

use std::cell::RefCell;

use typetorch::nn::{BatchNorm2d, Linear};
use typetorch::optim::Sgd;
use typetorch::prelude::*;
use typetorch::tch::COptimizer;
use typetorch_tests::simulator::Simulator;
use typetorch_tests::{cards, devices_but_mps, process::alone_with, skip};

use crate::model::{cpus, weights};
use crate::state::images;

fn ones(rows: usize) -> Tensor<shape![Batch, 1], f32, Cpu> {
    Tensor::ones_sized([rows, 1], Cpu)
}

/// Fits the output to 3 by calling `step` after each backward pass, and returns each replica's output.
fn fit<O>(start: impl Fn(Vec<Parameter>) -> O, step: impl Fn(&mut O)) {
    let devices = devices_but_mps();
    let mut parallel = DataParallel::new(Linear::<1, 1, Cpu>::new(Cpu), &devices).unwrap();
    let named = parallel.model().named_parameters().into_iter();
    let mut optimizer =
        start(named.filter(|(path, _)| path == "bias").map(|(_, bias)| bias).collect());
    let x = ones(devices.len());
    let outputs = |parallel: &mut DataParallel<Linear<1, 1, AnyDevice>>| {
        parallel.infer(&x, |_, layer, x| Ok(layer.forward(&x))).unwrap().to_vec()
    };
    for _ in 0..30 {
        let squared = parallel.backward(&x, |_, layer, x| {
            Ok(Loss::mean((layer.forward(&x) - 3.0).square().mean(), x.numel()))
        });
        squared.unwrap();
        outputs(&mut parallel);
        step(&mut optimizer);
    }
    let outputs = outputs(&mut parallel);
    assert!(outputs.iter().all(|&y| y == outputs[0] && (y - 3.0).abs() < 1e-4), "{outputs:?}");
}

#[test]
fn an_optimizer_over_kept_handles_reaches_every_replica() {
    fit(
        |parameters| (Sgd::new(&parameters, 0.25).unwrap(), parameters),
        |(optimizer, parameters)| optimizer.step(parameters).unwrap(),
    );
}

#[test]
fn so_does_tchs_sgd_which_no_version_counter_shows() {
    let start = |parameters: Vec<Parameter>| {
        let mut optimizer = COptimizer::sgd(0.25, 0.0, 0.0, 0.0, false).unwrap();
        parameters.iter().for_each(|bias| optimizer.add_parameters(bias.as_tch(), 0).unwrap());
        optimizer
    };
    fit(start, |optimizer| optimizer.step().unwrap());
}

#[test]
fn a_frozen_base_is_copied_once_and_again_only_after_a_write() {
    let Some(simulator) = Simulator::find() else {
        return skip("counting copies: it needs the simulated cards");
    };
    alone_with(&[("SIM_CUDA_DEVICES", "3")], || {
        let mut model = (Linear::<1, 4096, Cpu>::new(Cpu), Linear::<1, 1, Cpu>::new(Cpu));
        model.freeze("0").unwrap();
        let mut parallel = DataParallel::new(model, cards()).unwrap();
        let mut optimizer = Sgd::new(parallel.model(), 0.1).unwrap();
        let mut base = parallel.model().0.weight.tied();
        let mut bytes_of_a_step = || {
            simulator.reset_counters();
            let stepped = parallel.step(&mut optimizer, &ones(6), |_, (base, head), x| {
                Ok(Loss::sum(base.forward(&head.forward(&x)).sum()))
            });
            stepped.unwrap();
            simulator.count(c"peer_bytes") + simulator.count(c"nccl_bytes")
        };
        assert!((0..3).all(|_| bytes_of_a_step() < 1000));
        base *= 2.0;
        assert_eq!(bytes_of_a_step() / (4 * 4096), cards().len());
        assert!(bytes_of_a_step() < 1000);
    });
}

#[derive(ToDevice, Parameters)]
struct Cells<D: Device> {
    plain: Parameter<S1<1>, f32, D>,
    open: RefCell<Parameter<S1<1>, f32, D>>,
}

#[test]
fn a_forward_pass_writes_a_parameter_only_in_a_cell_and_only_if_the_step_succeeds()
-> anyhow::Result<()> {
    let one = || Parameter::new(Tensor::ones(Cpu));
    for devices in [cpus(1), devices_but_mps()] {
        let mut parallel =
            DataParallel::new(Cells { plain: one(), open: RefCell::new(one()) }, devices)?;
        let failed = parallel.backward(&ones(8), |_, model, _| {
            *model.open.borrow_mut() += 1.0;
            Err("too late".into())
        });
        let refused = parallel.backward(&ones(8), |_, model, _| {
            let mut handle = model.plain.tied();
            handle += 1.0;
            Ok(Loss::sum(handle.sum()))
        });
        assert!(
            failed.is_err() && refused.unwrap_err().to_string().contains("keep it in a `RefCell`")
        );
        assert_eq!(weights(parallel.model()), [1.0, 1.0]);

        parallel.backward(&ones(8), |_, model, x| {
            *model.open.borrow_mut() += 1.0;
            Ok(Loss::sum((x * &*model.open.borrow() * &model.plain).sum()))
        })?;
        let Cells { plain, open } = parallel.model();
        assert_eq!([plain.item(), open.borrow().item()], [1.0, 2.0]);
        assert_eq!(
            [plain.grad().unwrap().item(), open.borrow().grad().unwrap().item()],
            [16.0, 8.0]
        );
    }
    Ok(())
}

#[test]
fn a_step_that_the_optimizer_refuses_leaves_the_running_statistics() -> anyhow::Result<()> {
    let mut parallel = DataParallel::new(BatchNorm2d::<2, Cpu, f64>::new(Cpu), cpus(2))?;
    let mut optimizer = Sgd::new(parallel.model(), 0.1)?;
    optimizer.set_learning_rate(f64::NAN);
    assert!(
        parallel
            .step(&mut optimizer, &images(6), |_, norm, x| Ok(Loss::sum(norm.forward(&x).sum())))
            .is_err()
    );
    assert_eq!(
        (parallel.model().running_mean.to_vec(), parallel.model().num_batches_tracked.item()),
        (vec![0.0; 2], 0)
    );
    Ok(())
}

type Ids<D> = RefCell<Tensor<S1<2>, i64, D>>;

#[derive(ToDevice)]
pub struct Counters<D: Device> {
    weight: Parameter<(), f32, D>,
    seed: RefCell<Tensor<(), i64, D>>,
    #[typetorch(merge = "sum")]
    sum: Ids<D>,
    #[typetorch(merge = "max")]
    max: Ids<D>,
    #[typetorch(merge = "min")]
    min: Ids<D>,
    #[typetorch(merge = "first")]
    first: Ids<D>,
    #[typetorch(merge = "mean")]
    mean: Ids<D>,
    unmarked: Ids<D>,
    tenth: RefCell<Tensor<(), f64, D>>,
}

/// Two replicas in all, of which the first writes `[10, 700]` and the second `[500, 20]`.
pub fn check_merges(devices: &[AnyDevice]) -> anyhow::Result<()> {
    const SEED: i64 = 6_364_136_223_846_793_005;
    let ids = || RefCell::new(Tensor::ones(Cpu));
    let model = Counters {
        weight: Parameter::new(Tensor::ones(Cpu)),
        seed: RefCell::new(Tensor::from_array(SEED, Cpu)),
        sum: ids(),
        max: ids(),
        min: ids(),
        first: ids(),
        mean: ids(),
        unmarked: ids(),
        tenth: RefCell::new(Tensor::zeros(Cpu)),
    };
    let mut parallel = DataParallel::new(model, devices)?;
    let batch =
        parallel.world().shard(&Tensor::from_array([[10_i64, 700], [10, 700], [500, 20]], Cpu))?;
    let mut write = |unmarked: bool| {
        parallel.backward(&batch, |device, model, x| {
            *model.seed.borrow_mut() += 1;
            *model.tenth.borrow_mut() = Tensor::full(0.1, device);
            let marked = [&model.sum, &model.max, &model.min, &model.first, &model.mean];
            for cell in marked.into_iter().chain(unmarked.then_some(&model.unmarked)) {
                *cell.borrow_mut() = x.select(Batch, 0);
            }
            Ok(Loss::sum(model.weight.square()))
        })
    };
    let error = write(true).unwrap_err();
    assert!(error.path() == Some("unmarked") && error.to_string().contains("merge = "), "{error}");
    write(false)?;
    let model = parallel.model();
    assert_eq!((model.seed.borrow().item(), model.tenth.borrow().item()), (SEED + 1, 0.1));
    let merged = [&model.sum, &model.max, &model.min, &model.first, &model.mean, &model.unmarked];
    let expected = [[509, 719], [500, 700], [10, 20], [10, 700], [173, 473], [1, 1]];
    assert_eq!(merged.map(|cell| cell.borrow().to_array()), expected);
    Ok(())
}

#[test]
fn buffers_merge_by_their_rules_and_replicas_that_agree_give_their_value() -> anyhow::Result<()> {
    check_merges(&cpus(2))?;
    check_merges(devices_but_mps().last_chunk::<2>().unwrap())
}
