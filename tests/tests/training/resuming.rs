//! An optimizer takes its state from the file that it loads, and refuses other settings.

use std::path::PathBuf;

use typetorch::nn::Linear;
use typetorch::optim::{Adam, AdamW, Sgd};
use typetorch::prelude::*;
use typetorch::{ErrorKind, Result};

use crate::reference::values;

type Pair<T = f32> = [Linear<8, 8, Cpu, T>; 2];

fn pair() -> Pair {
    let mut pair = [Linear::new(Cpu), Linear::new(Cpu)];
    pair.map_parameters(|_, value| value.ones_like()).unwrap();
    pair
}

fn steps<T: Float>(count: usize, (model, optimizer): &mut (Pair<T>, impl Optimizer)) {
    for _ in 0..count {
        model.clear_gradients();
        for (_, parameter) in model.named_parameters().iter().filter(|named| !named.1.is_frozen()) {
            parameter.as_tch().square().sum(None).backward();
        }
        optimizer.step(model).unwrap();
    }
}

fn start(model: Pair) -> (Pair, AdamW) {
    let optimizer = AdamW::new(&model, 1e-3).unwrap();
    (model, optimizer)
}

fn saved(value: &impl Parameters) -> (tempfile::TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    value.save(&path).unwrap();
    (folder, path)
}

fn state_names(optimizer: &impl Parameters) -> Vec<String> {
    let names = optimizer.named_buffers().into_iter().map(|named| named.0);
    names.filter(|name| name.starts_with("state")).collect()
}

#[test]
fn frozen_weights_add_nothing_to_the_file() {
    let mut model = pair();
    model.freeze("0").unwrap();
    let mut run = start(model);
    steps(2, &mut run);
    let (_folder, path) = saved(&run.1);
    let file = Checkpoint::open(&path).unwrap();
    assert!(file.shapes().all(|(key, _)| !key.starts_with("state.0")));
    assert_eq!(file.shapes().filter(|(key, _)| key.starts_with("state.1")).count(), 6);

    // An optimizer that has more state than the file loses it.
    let mut other = start(pair());
    steps(1, &mut other);
    other.1.load(&path).unwrap();
    assert_eq!((state_names(&other.1), values(&other.1)), (state_names(&run.1), values(&run.1)));
}

#[test]
fn other_settings_are_refused_by_name_unless_they_are_ignored() -> Result<()> {
    let mut run = start(pair());
    steps(2, &mut run);
    let (_folder, path) = saved(&run.1);
    let model = pair();
    let mut slower = AdamW::builder(1e-3).betas(0.8, 0.999).build(&model)?;
    for (error, setting) in [
        (Adam::new(&model, 1e-3)?.load(&path), "`optimizer` is"),
        (Sgd::new(&model, 1e-3)?.load(&path), "`optimizer` is"),
        (slower.load(&path), "`betas` is [0.9,0.999] in the file"),
    ] {
        let error = error.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Checkpoint && error.to_string().contains(setting),
            "{error}"
        );
    }
    assert_eq!(state_names(&slower), [""; 0]);
    Checkpoint::open(&path)?.ignore("settings").load(&mut slower)?;
    assert_eq!(state_names(&slower), state_names(&run.1));
    Ok(())
}

#[test]
fn a_refused_load_leaves_the_optimizer_as_it_was() {
    let mut run = start(pair());
    steps(2, &mut run);
    let (_folder, path) = saved(&(&run.0, &run.1, Tensor::<S1<1>, f32, _>::ones(Cpu)));
    let mut other = start(pair());
    other.0.freeze("1").unwrap();
    steps(1, &mut other);
    let before = (state_names(&other.1), values(&other));
    assert_eq!(other.load(&path).unwrap_err().kind(), ErrorKind::Checkpoint);
    assert_eq!((state_names(&other.1), values(&other)), before);
}

#[test]
fn options_and_builds_reach_the_state_that_is_yet_to_be_made() -> Result<()> {
    let mut run = start(pair());
    steps(2, &mut run);
    let (_folder, path) = saved(&[&run]);
    let open = || Checkpoint::open(&path).map(|file| file.strip_prefix("0"));
    assert_eq!(values(&open()?.build(|| start(pair()))?), values(&run));
    for file in [open()?.keep("1.state.0"), open()?.ignore("1.state.0")] {
        let names = state_names(&file.build(|| start(pair()))?.1);
        assert!(names.len() == 6 && names.iter().all(|name| name.starts_with("state.1")));
    }
    Ok(())
}

#[test]
fn a_16_bit_run_resumes_with_what_rounding_took() -> Result<()> {
    let start = || start(pair()).to_dtype::<bf16>();
    let (mut run, mut resumed) = (start()?, start()?);
    steps(1, &mut run);
    let (_folder, path) = saved(&run);
    resumed.load(&path)?;
    steps(2, &mut run);
    steps(2, &mut resumed);
    assert_eq!(values(&resumed), values(&run));
    // Each step is 0.001, and only three together reach the next bf16 below 1.
    assert_eq!(values(&resumed.0)[0][0], 0.996_093_75);
    Ok(())
}
