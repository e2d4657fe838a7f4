//! What a stage writes to a copy reaches the original, or is an error.

use typetorch::nn::Linear;
use typetorch::optim::AdamW;
use typetorch::{Result, prelude::*};
use typetorch_tests::devices_but_mps;

use crate::model::{CPU, Saved, assert_close};

type Row = Tensor<S1<4>>;

/// Runs the stage `1` on the last device, and the others on the one before.
fn split<M: ToDevice<On<AnyDevice> = M>>(model: &mut M) -> Result<AnyDevice> {
    let [.., home, last] = devices_but_mps()[..] else { unreachable!() };
    let home = if home.is_cpu() == last.is_cpu() { home } else { last };
    let budgets = Budgets::free().on(home, 1 << 30).on(last, 1 << 30);
    Plan::for_training(model, &budgets.pin("1", Place::On(last)))?.apply(model).map(|()| home)
}

fn layers() -> [Stage<Linear<4, 4, AnyDevice, AnyDType>>; 3] {
    [(); 3].map(|()| Stage::new(Linear::<4, 4>::new(CPU).erase_dtypes()))
}

#[test]
fn slices_of_one_cache_are_written_back() -> Result<()> {
    let mut model = layers();
    model.part_mut("2")?.set_stage_arithmetic::<bf16>()?;
    let cache = Tensor::<S2<3, 4>>::zeros(split(&mut model)?);
    let mut rows = [0, 1, 2].map(|layer| cache.select(At::<0>, layer));
    for _ in 0..2 {
        for (stage, row) in model.iter().zip(&mut rows) {
            no_grad(|| stage.run(row, |_, row| row.copy_(&(&*row + 1.0))))?;
        }
    }
    assert_eq!(cache.cast::<f32>().to_vec(), [2.0; 12]);
    Ok(())
}

#[test]
fn a_small_tensor_that_stages_share_keeps_none_of_them_together_and_stays_one() -> Result<()> {
    #[derive(ToDevice, Parameters)]
    struct Counting(Linear<64, 64>, #[typetorch(transient)] Row);

    let count = Row::zeros(CPU);
    let handle = || Tensor::from_tch(count.as_tch().shallow_clone()).unwrap();
    let mut model = [(); 3].map(|()| Stage::new(Counting(Linear::new(CPU), handle())));
    let plan = Plan::for_inference(&model, &"cpu=20KiB,cpu:1=40KiB".parse()?)?;
    assert_eq!(plan.places().last(), Some(("2", Place::On(AnyDevice::Cpu(1)))));
    split(&mut model)?;
    let count = |stage: &Stage<Counting>| {
        no_grad(|| stage.run((), |own, ()| (own.1.copy_(&(&own.1 + 1.0)), own.1.sum()).1))
    };
    let counts = model.iter().map(|stage| Ok(count(stage)?.cast::<f32>().item()));
    assert_eq!(counts.collect::<Result<Vec<_>>>()?, [4.0, 8.0, 12.0]);
    Ok(())
}

#[test]
fn a_write_that_would_be_lost_or_repeated_is_refused() -> Result<()> {
    let (folder, mut model) = (tempfile::tempdir().unwrap(), layers());
    model.recompute_stages(true)?;
    let twice = model[0].run((), |layer, ()| {
        no_grad(|| layer.weight.fill_(2.0));
        layer.weight.sum()
    });
    assert!(twice.unwrap_err().to_string().contains("has written a parameter"));

    let path = folder.path().join("model");
    model.save(&path).and_then(|()| model.load(&path))?;
    let budgets = Budgets::free().on(CPU, 1 << 20).pin("", Place::File);
    Plan::for_inference(&model, &budgets)?.apply(&mut model)?;
    let lost =
        no_grad(|| model[0].run((), |x, ()| drop(x.weight.as_tch().shallow_clone().fill_(1.0))));
    assert!(lost.unwrap_err().to_string().contains("a write would be lost"));
    let kept = model[0].run(&mut Row::zeros(CPU), |layer, row| layer.forward(row));
    assert!(kept.unwrap_err().to_string().contains("call it under `no_grad`"));
    Ok(())
}

#[test]
fn an_optimizers_state_goes_beside_its_weights_and_counts_once() -> Result<()> {
    let saved = Saved::new(4);
    let mut runs = [(); 2].map(|()| (AdamW::new(&saved.whole(), 1e-3).unwrap(), saved.whole()));
    let device = *devices_but_mps().last().unwrap();
    let step = |(optimizer, model): &mut (AdamW, crate::model::Net)| {
        model.clear_gradients();
        let loss = model.forward(&mut [])?.square().mean();
        loss.backward();
        optimizer.step(model).map(|()| loss.item())
    };
    let mut tables = Vec::new();
    for pinned in ["1.blocks.0", "1.blocks.2", "1.blocks.0"] {
        let budgets = Budgets::free().on(device, 1 << 22).on(CPU, 1 << 21).pin(pinned, Place::Host);
        let plan = tables.push_mut(Plan::for_training(&runs[0], &budgets)?);
        plan.apply(&mut runs[0])?;
        assert_close(&[step(&mut runs[0])?], &[step(&mut runs[1])?]);
    }
    assert_eq!(tables[0].to_string(), tables[2].to_string());
    Ok(())
}
