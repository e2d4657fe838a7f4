//! Budgets as people type them, the places that a plan chooses, and what it says.

use typetorch::nn::Linear;
use typetorch::{ErrorKind, Result, prelude::*};

use crate::model::{CPU, Net, Saved, with_room};

fn plan(budgets: &str) -> Result<Plan> {
    Plan::for_inference(&outline(|| Net::new(10)), &with_room(budgets.parse()?))
}

#[test]
fn stages_fill_the_devices_in_order_then_the_host_then_the_file() -> Result<()> {
    let table = "\
stages                run on    weights
table to blocks.0     cuda:0    130.5 KiB on cuda:0
blocks.1 to blocks.4  cuda:1    266.0 KiB on cuda:1
blocks.5 to blocks.6  cuda:0    131.0 KiB on cpu, 2.0 KiB on cuda:0
blocks.7 to blocks.9  cuda:0    196.5 KiB in the file, 3.0 KiB on cuda:0
head                  cuda:0    none of its own
(in no stage)         cuda:0    512 B on cuda:0
at most, while it runs: 395.0 KiB of 400.0 KiB on cuda:0, 362.0 KiB of 400.0 KiB on cuda:1, 131.0 KiB of 150.0 KiB on cpu";
    assert_eq!(plan("cuda:0=400KiB,cuda:1=400KiB,cpu=150KiB")?.to_string(), table);
    assert_eq!(plan(" CUDA = 400 kib , cpu=0.146484375MiB, cuda:1=409600B,")?.to_string(), table);
    assert!(plan("cuda:0=1GB,cuda:1=1GB")?.places().all(|x| x.1 == Place::On(AnyDevice::Cuda(0))));
    assert!(plan(" Auto ")?.places().all(|(_, place)| place == Place::On(select_device())));
    Ok(())
}

#[test]
fn text_that_is_no_budget_is_refused() {
    for (text, expected) in [
        ("", "write `auto`"),
        ("cuda:0", "write `auto`"),
        ("cuda:0=20", "has no unit"),
        ("cpu=0.1", "has no unit"),
        ("cuda:0=-1GB", "is not a budget"),
        ("cuda:0=1,5GB", "is not a budget"),
        ("cuda:0=lots", "is not a budget"),
        ("0=20GiB", "is not a device"),
        ("disk=1TB", "is not a device"),
        ("cpu=1GB,CPU:0=2GB", "has one already"),
    ] {
        let error = text.parse::<Budgets>().unwrap_err().to_string();
        assert!(error.contains(expected), "{text}: {error}");
    }
}

#[test]
fn pins_win_and_a_pin_that_cannot_hold_is_refused() -> Result<()> {
    let (model, second) = (outline(|| Net::new(3)), Place::On(AnyDevice::Cuda(1)));
    let budgets: Budgets = "cuda:0=1GB,cuda:1=1GB".parse()?;
    let pinned = budgets.clone().pin("blocks", Place::File).pin("*.1.linear", Place::Host);
    let plan = Plan::for_inference(&model, &pinned.pin("head", second))?;
    let places = Vec::from_iter(plan.places().map(|(_, place)| place));
    assert_eq!(places, [second, Place::File, Place::Host, Place::File, second]);
    for (pattern, place, expected) in [
        ("block.1", Place::Host, "did you mean `blocks.1`"),
        ("gain", Place::Host, "it is in no `Stage`"),
        ("head", Place::On(AnyDevice::Cuda(2)), "cuda:2 has no budget"),
        ("head", Place::On(CPU), "write `Place::Host`"),
    ] {
        let error = Plan::for_inference(&model, &budgets.clone().pin(pattern, place)).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
    Ok(())
}

#[test]
fn a_model_that_cannot_fit_says_what_is_too_large_and_by_how_much() -> Result<()> {
    let error = plan("cuda:0=200KiB").unwrap_err();
    let expected = "\
the model does not fit: cuda:0 needs 36.1 KiB more than its 200.0 KiB
  10.6 KiB for weights; the largest, `gain`, is in no `Stage`
  65.5 KiB for running stages, of which `blocks.0` is the largest
  160.0 KiB for activations and caches";
    assert_eq!((error.kind(), &*error.to_string()), (ErrorKind::OutOfMemory, expected));

    let refusal = |model: &Net, trains: bool| {
        let new = if trains { Plan::for_training } else { Plan::for_inference };
        new(model, &"cuda:0=400KiB,cpu=100KiB".parse().unwrap()).unwrap_err().to_string()
    };
    assert!(refusal(&Saved::new(10).resting(), true).contains("trains, and so cannot rest"));
    assert!(refusal(&Net::new(10), false).contains("is not as a file has it"));
    let plain = Plan::for_inference(&Linear::<512, 512>::new(CPU), &"cpu=1MB".parse()?);
    assert!(plain.unwrap_err().to_string().contains("`weight`, is in no `Stage`"));
    Ok(())
}

#[test]
fn a_plan_is_for_the_model_that_it_was_made_for() -> Result<()> {
    let saved = Saved::new(4);
    let mut model = saved.whole();
    model.freeze("")?;
    let plan = Plan::for_training(&model, &"cpu=600KiB".parse()?)?;
    assert!(plan.apply(&mut Net::new(5)).unwrap_err().to_string().contains("other stages"));
    model.unfreeze("")?;
    assert!(plan.apply(&mut model).unwrap_err().to_string().contains("has changed since"));
    Ok(())
}
