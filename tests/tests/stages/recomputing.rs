//! Activations that are computed again for the backward pass.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use proptest::prelude::*;
use typetorch::nn::Linear;
use typetorch::prelude::*;
use typetorch_tests::process::{alone, status_mib};
use typetorch_tests::{devices_but_mps, seeded};

use crate::model::*;

#[test]
fn any_stages_give_the_plain_runs_gradients_statistics_and_later_draws() {
    let cases = (
        any::<[bool; 3]>(),
        prop::sample::select(&["", "first", "blocks.1", "blocks.*.linear"][..]),
        2..7_usize,
        any::<u64>(),
    );
    alone(|| {
        proptest!(seeded(12), |((recomputed, frozen, count, seed) in cases)| {
            for device in devices_but_mps() {
                let run = |recomputed: [bool; 3]| {
                    manual_seed(seed);
                    let mut net: Net<_> = Net::new(device);
                    if !frozen.is_empty() {
                        net.freeze(frozen).unwrap();
                    }
                    for (block, on) in net.blocks.iter_mut().zip(recomputed) {
                        block.recompute_stages(on).unwrap();
                    }
                    // Two graphs are alive at once.
                    let losses = [(); 2].map(|()| net.loss(&rows(count, device)).unwrap());
                    losses.iter().rev().for_each(|loss| loss.backward());
                    let draws = [device, Cpu.into()].map(|on| rows::<_, f64>(1, on).rand_like().to_vec());
                    (state(&net), losses.map(|loss| loss.item()), draws)
                };
                let (found, expected) = (run(recomputed), run([false; 3]));
                assert_close(&found.0, &expected.0, 1e-12);
                assert_eq!((found.1, found.2), (expected.1, expected.2));
            }
        });
    });
}

#[test]
fn replicas_recompute_with_their_own_masks() {
    alone(|| {
        let run = |on| -> Result<_> {
            manual_seed(3);
            let mut net: Net<Cpu> = Net::new(Cpu);
            net.recompute_stages(on)?;
            let mut parallel = DataParallel::new(net, devices_but_mps())?;
            let loss = parallel.backward(&rows::<_, f64>(17, Cpu), |_, net, x| {
                Ok(Loss::mean(net.loss(&x)?, x.size(Batch)))
            })?;
            Ok((state(parallel.model()), loss))
        };
        let (found, expected) = (run(true).unwrap(), run(false).unwrap());
        assert_close(&found.0, &expected.0, 1e-12);
        assert_eq!(found.1, expected.1);
    });
}

#[test]
fn a_mask_is_replayed_though_another_thread_draws_meanwhile() -> Result<()> {
    let (stage, done) = (Stage::recomputed(()), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                drop(Tensor::<S1<3>, f32, _>::rand(Cpu));
            }
        });
        let agrees = (0..200).all(|_| {
            let x = Tensor::<S1<64>, f32, _>::ones(Cpu).with_grad();
            let y = stage.run(&x, |(), x| x.dropout(0.5, true).dropout(0.5, true)).unwrap();
            y.sum().backward();
            x.grad().unwrap().equal(&y)
        });
        done.store(true, Relaxed);
        assert!(agrees);
    });
    Ok(())
}

#[test]
fn it_runs_again_only_for_a_backward_pass_and_adds_nothing_to_paths() -> Result<()> {
    static CALLS: AtomicUsize = AtomicUsize::new(0);
    let mut stage = Stage::recomputed(Linear::<4, 4, Cpu, f64>::new(Cpu));
    let calls = |stage: &Stage<Linear<4, 4, Cpu, f64>>| {
        let counted = stage.run(rows(2, Cpu), |linear, x| {
            CALLS.fetch_add(1, Relaxed);
            linear.forward(&x).sum()
        });
        let _ = counted.unwrap().try_backward();
        CALLS.swap(0, Relaxed)
    };
    assert_eq!((calls(&stage), no_grad(|| calls(&stage))), (2, 1));
    assert_eq!(calls(&stage.to_device(Cpu)?), 2);
    stage.recompute_stages(false)?;
    assert_eq!(calls(&stage), 1);
    assert_eq!(stage.named_parameters()[0].0, "weight");
    assert!(
        stage.into_inner().recompute_stages(true).unwrap_err().to_string().contains("no stage")
    );
    Ok(())
}

#[test]
fn stages_nest_and_have_second_derivatives() -> Result<()> {
    let linear = Linear::<4, 4, Cpu, f64>::new(Cpu);
    let run = |on| -> Result<_> {
        let mut outer = Stage::new(Stage::new(linear.to_device(Cpu)?));
        outer.recompute_stages(on)?;
        let (x, power) = (rows::<_, f64>(3, Cpu).with_grad(), 3_i64);
        let (y, same) = outer.try_run((&x, &x), move |inner, (x, again)| {
            let y = inner.run((x, power), |linear, (x, power)| linear.forward(x).pow(power))?;
            Ok((y * again, x.erase_shape()))
        })?;
        (y.sum() + same.sum()).gradient(&x).square().sum().backward();
        Ok([state(&outer), vec![("x".into(), x.grad().unwrap().to_vec())]].concat())
    };
    assert_close(&run(true)?, &run(false)?, 1e-12);
    Ok(())
}

#[test]
fn state_in_cells_is_read_as_it_was_and_changed_once() -> Result<()> {
    #[derive(ToDevice, Parameters)]
    struct Counter {
        replaced: RefCell<Tensor<(), f64, Cpu>>,
        written: Tensor<(), f64, Cpu>,
        #[typetorch(transient)]
        penalty: RefCell<Option<Tensor<(), f64, Cpu>>>,
    }
    let (replaced, written) = (Tensor::full(2, Cpu).into(), Tensor::full(5, Cpu));
    let stage = Stage::recomputed(Counter { replaced, written, penalty: None.into() });
    let x = Tensor::<(), f64, _>::ones(Cpu).with_grad();
    let forward = |counter: &Counter, x: &Tensor<(), f64, Cpu>| {
        *counter.replaced.borrow_mut() += 1;
        counter.written.copy_(&(&counter.written * 2));
        counter.penalty.replace(Some(x * 1000));
        x * (&*counter.replaced.borrow() * &counter.written)
    };
    let sum = stage.run(&x, forward)? + stage.run(&x, forward)?;
    let counter = stage.into_inner();
    (sum + counter.penalty.take().unwrap()).backward();
    assert_eq!(x.grad().unwrap().item(), 3.0 * 10.0 + 4.0 * 20.0 + 1000.0);
    assert_eq!((counter.replaced.borrow().item(), counter.written.item()), (4.0, 20.0));
    Ok(())
}

#[test]
fn a_mutable_input_is_changed_once_and_a_shared_one_must_not_change() -> Result<()> {
    let stage = Stage::recomputed(Parameter::<(), f64, _>::new(Tensor::full(3, Cpu)));
    let mut seen = Vec::new();
    stage.run(&mut seen, |weight, seen| seen.push(weight.square()))?;
    seen[0].backward();
    assert_eq!((seen.len(), state(&stage)[0].1[0]), (1, 6.0));

    let (x, cell) = (Tensor::<(), f64, _>::ones(Cpu), RefCell::new(0));
    let refusals =
        [stage.run(&x, |_, x| x.fill_(0)), stage.run(&cell, |_, cell| *cell.borrow_mut() += 1)];
    assert!(
        refusals
            .iter()
            .all(|run| run.as_ref().is_err_and(|error| error.to_string().contains("`&mut`")))
    );
    Ok(())
}

#[test]
fn a_write_or_a_panic_before_the_backward_pass_is_its_error() -> Result<()> {
    static AGAIN: AtomicBool = AtomicBool::new(false);
    let mut stage = Stage::recomputed(Parameter::<(), f64, _>::new(Tensor::ones(Cpu)));
    let loss = stage.run((), |weight, ()| weight * 2)?;
    stage.map_parameters(|_, weight| weight + 1)?;
    assert!(loss.try_backward().unwrap_err().to_string().contains("modified by an inplace"));

    let loss = stage.run((), |weight, ()| {
        assert!(!AGAIN.swap(true, Relaxed), "not twice");
        weight * 2
    })?;
    assert!(loss.try_backward().unwrap_err().to_string().contains("not twice"));
    Ok(())
}

#[test]
fn activations_are_not_kept() {
    alone(|| {
        let stage = Stage::recomputed(Parameter::<(), f32, _>::new(Tensor::ones(Cpu)));
        // Each call makes 40 MiB that a plain run would keep.
        let call =
            || stage.run((), |w, ()| (Tensor::<S1<10_485_760>, f32, _>::ones(Cpu) * w).sum());
        call().unwrap().backward();
        let before = status_mib("VmRSS");
        let losses = [(); 5].map(|()| call().unwrap());
        assert!(status_mib("VmRSS") - before < 20 && losses[4].requires_grad());
    });
}
