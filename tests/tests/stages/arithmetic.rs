//! Stages that compute in another dtype than their weights have.

use std::cell::RefCell;

use anyhow::Result;
use typetorch::nn::{BatchNorm2d, Linear};
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::{devices_but_mps, process::alone};

use crate::model::*;

#[test]
fn a_stage_gives_the_results_of_a_working_copy_also_when_it_is_recomputed() -> Result<()> {
    for (device, recompute) in
        devices_but_mps().into_iter().flat_map(|on| [(on, false), (on, true)])
    {
        let (plain, x) = (Linear::<4, 4>::new(device), rows::<_, f32>(5, device).with_grad());
        let mut stage = Stage::new(plain.to_device(device)?).erase_dtypes();
        stage.set_stage_arithmetic::<bf16>()?;
        stage.recompute_stages(recompute)?;

        let expected = plain.cast::<bf16>()?.forward(&x.cast()).tanh().cast::<f32>();
        expected.square().sum().backward();
        let other = x.with_grad().erase_dtype();
        let (found, inside) =
            stage.run(&other, |linear, x| (linear.forward(x).tanh(), x.dtype()))?;
        found.square().sum().backward();
        assert_eq!((inside, found.dtype()), (Kind::BFloat16, Kind::Float));
        assert_eq!(found.cast::<f32>().to_vec(), expected.to_vec());
        assert_eq!(other.grad().unwrap().cast::<f32>().to_vec(), x.grad().unwrap().to_vec());
        assert_eq!(state(&stage), state(&plain));

        stage.set_stage_arithmetic::<AnyDType>()?;
        assert_eq!(stage.run((), |linear, ()| linear.weight.dtype())?, Kind::Float);
    }
    Ok(())
}

#[test]
fn a_part_of_a_model_computes_in_another_dtype_on_replicas() {
    alone(|| {
        let run = |narrow: bool| -> Result<_> {
            manual_seed(1);
            let mut net = Net::<Cpu>::new(Cpu).erase_dtypes();
            net.part_mut("**.dropout")?.eval();
            if narrow {
                net.part_mut("blocks.0")?.and("blocks.2")?.set_stage_arithmetic::<f32>()?;
                net.part_mut("blocks.2")?.recompute_stages(true)?;
            }
            let mut parallel = DataParallel::new(net, devices_but_mps())?;
            let x = rows::<_, f64>(40, Cpu).erase_dtype();
            parallel.backward(&x, |_, net, x| {
                let mask = x.gt(-1.0);
                let mut x = net.first.forward(&x);
                for block in &net.blocks {
                    x = block
                        .run((&x, &mask), |block, (x, mask)| block.forward(x, Some(mask)).rows)?;
                }
                Ok(Loss::mean(x.square().mean(), x.size(Batch)))
            })?;
            Ok(state(parallel.model()))
        };
        let (found, expected) = (run(true).unwrap(), run(false).unwrap());
        assert_close(&found, &expected, 1e-5);
        assert_ne!(found, expected);
    });
}

#[test]
fn running_statistics_follow_the_f32_run_in_16_bits() -> Result<()> {
    for device in devices_but_mps() {
        let x = rows::<_, bf16>(8, device).reshape(to![Batch, 4, 1, 1]) + 5.0;
        let new = || BatchNorm2d::<4> { momentum: 0.001, ..BatchNorm2d::new(device) };
        let (exact, copied, narrow) = (new(), new(), new().to_dtype::<bf16>()?);
        let mut stage = Stage::new(new()).erase_dtypes();
        stage.set_stage_arithmetic::<bf16>()?;
        // A step is a thousandth of the way, and bf16 has under three digits.
        for _ in 0..100 {
            let _ =
                (exact.forward(&x.cast()), copied.cast::<bf16>()?.forward(&x), narrow.forward(&x));
            let _ = stage.run(&x.erase_dtype(), |norm, x| norm.forward(x))?;
        }
        assert_close(&state(&copied), &state(&exact), 1e-5);
        assert_close(&state(&stage), &state(&exact), 1e-5);
        assert_close(&state(&narrow), &state(&exact), 2e-3);
    }
    Ok(())
}

#[test]
fn caches_stay_and_constants_keep_their_precision() -> Result<()> {
    type Value = Tensor<(), AnyDType, Cpu>;
    #[derive(ToDevice, Parameters)]
    struct Layer {
        #[typetorch(transient)]
        constant: Value,
        #[typetorch(transient)]
        written: Value,
        #[typetorch(transient)]
        grown: RefCell<Vec<Value>>,
    }
    let value = |number: f64| Tensor::<(), f64, _>::full(number, Cpu).erase_dtype();
    let mut stage =
        Stage::new(Layer { constant: value(1.001), written: value(0.0), grown: vec![].into() });
    stage.set_stage_arithmetic::<bf16>()?;
    let mut outer = value(0.0);
    for _ in 0..3 {
        let forward = |layer: &Layer, outer: &mut Value| {
            layer.written.copy_(&(&layer.written + &layer.constant));
            layer.grown.borrow_mut().push(&layer.constant * 2);
            outer.copy_(&(&*outer + 2));
        };
        inference_mode(|| stage.run(&mut outer, forward))?;
    }
    let Layer { constant, written, grown } = stage.into_inner();
    assert_eq!([constant, written, outer].map(|x| x.cast::<f64>().item()), [1.001, 3.0, 6.0]);
    assert_eq!(grown.borrow().len(), 3);
    Ok(())
}

#[test]
fn what_would_be_lost_is_refused_and_the_weights_come_back() -> Result<()> {
    let mut typed = Stage::new(Linear::<4, 4, Cpu>::new(Cpu));
    typed.set_stage_arithmetic::<bf16>()?;
    assert!(typed.run((), |_, ()| ()).unwrap_err().to_string().contains("erase_dtypes"));

    let (stage, x) = (typed.erase_dtypes(), rows::<_, f32>(1, Cpu).erase_dtype());
    let written = inference_mode(|| stage.run(&x, |_, x| x.fill_(0)));
    assert!(written.unwrap_err().to_string().contains("`&mut`"));
    let write = || stage.run((), |linear, ()| no_grad(|| linear.weight.fill_(0)));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(write)).is_err());
    assert_eq!(stage.into_inner().weight.dtype(), Kind::Float);
    Ok(())
}
