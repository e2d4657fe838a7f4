//! Fine-tunes have the losses of transformers and peft, and those open what they leave.

use std::path::Path;

use anyhow::Result;
use typetorch::prelude::*;
use typetorch_examples::llama::{Finetune, Hardware, Precision, Pretrained, Recipe};
use typetorch_tests::launch::{own_device, rank_folder, torchrun};
use typetorch_tests::{devices_but_mps, process::alone};

use crate::{SMOL, reference};

pub fn recipe(lora: Option<usize>, dtype: Precision) -> Recipe {
    Recipe { dtype, lora, batch: 3, length: 12, seed: 1, lr: Some(1e-3), dropout: 0.0 }
}

pub fn text(rows: u32) -> Vec<u32> {
    (0..rows * 12).map(|i| 3 + i * i % 90).collect()
}

/// A small checkpoint with grouped heads and a tie.
pub fn small(folder: &Path) -> Result<Pretrained> {
    reference::<()>("small", folder, &[])?;
    Pretrained::open(&folder.to_string_lossy())
}

fn start(
    base: &Pretrained,
    recipe: &Recipe,
    text: Vec<u32>,
    devices: &[AnyDevice],
    recompute: bool,
) -> Result<Finetune> {
    let model = base.load_for(recipe, devices[0])?;
    Finetune::new(model, text, recipe, 4, Hardware::Replicas(devices), recompute)
}

pub fn losses(run: &mut Finetune, steps: usize) -> Result<Vec<f64>> {
    (0..steps).map(|_| run.step()).collect()
}

#[track_caller]
pub fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
    let is_close = found.iter().zip(expected).all(|(a, b)| (a - b).abs() < tolerance);
    assert!(is_close && found.len() == expected.len(), "{found:?}\n{expected:?}");
}

/// The text is one batch, so that the reference needs no order. Returns its losses.
fn agrees(base: &Pretrained, recipe: &Recipe) -> Result<Vec<f64>> {
    let [first, last] = [tempfile::tempdir()?, tempfile::tempdir()?];
    let mut run = start(base, recipe, text(3), &[Cpu.into()], false)?;
    run.export(base, first.path())?;
    let mut found = losses(&mut run, 3)?;
    run.export(base, last.path())?;
    found.push(run.step()?);

    let arguments =
        [&*last.path().to_string_lossy(), &format!("{:?}", text(3)), &recipe.rate().to_string()];
    let (expected, exported): (Vec<f64>, f64) = reference("finetune", first.path(), &arguments)?;
    assert_close(&found, &expected, 2e-4);
    assert_close(&found[3..], &[exported], 2e-5);
    assert!(found[3] < found[0] - 0.01, "{found:?}");

    let tuned =
        Pretrained::open(&last.path().to_string_lossy())?.load::<_, f32>(AnyDevice::Cpu(0))?;
    assert_close(&[tuned.loss(&tuned.batch(&text(3), 3)?)?.item().into()], &found[3..], 2e-5);
    Ok(expected)
}

#[test]
fn small_models_have_the_references_losses_on_any_devices_and_in_any_dtype() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let (base, all) = (small(folder.path()).unwrap(), devices_but_mps());
        for lora in [None, Some(4)] {
            let expected = agrees(&base, &recipe(lora, Precision::F32)).unwrap();
            for (dtype, tolerance) in
                [(Precision::F32, 2e-4), (Precision::Bf16, 5e-2), (Precision::F16, 5e-3)]
            {
                for (devices, recompute) in
                    [(&all[all.len() - 1..], true), (&all[..2], false), (&all[1..], true)]
                {
                    let mut run =
                        start(&base, &recipe(lora, dtype), text(3), devices, recompute).unwrap();
                    assert_close(&losses(&mut run, 4).unwrap(), &expected, tolerance);
                }
            }
        }
    });
}

#[test]
fn small_runs_resume_exactly_and_only_with_their_own_flags() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let (base, path) = (small(folder.path()).unwrap(), folder.path().join("run"));
        for lora in [None, Some(2)] {
            let recipe = Recipe { dropout: 0.2, ..recipe(lora, Precision::F16) };
            let new = |recipe: &Recipe, rows| {
                start(&base, recipe, text(rows), &devices_but_mps(), true).unwrap()
            };
            let mut run = new(&recipe, 5);
            losses(&mut run, 2).and_then(|_| run.save(&path, "base")).unwrap();
            let expected = losses(&mut run, 2).unwrap();
            run = new(&recipe, 5);
            run.load(&path, "base").unwrap();
            assert_eq!((run.steps_taken(), losses(&mut run, 2).unwrap()), (2, expected));

            let other = Recipe { seed: 2, ..recipe.clone() };
            for (flag, recipe, rows, base) in [
                ("--seed", &other, 5, "base"),
                ("--data", &recipe, 6, "base"),
                ("--model", &recipe, 5, ""),
            ] {
                assert!(
                    new(recipe, rows).load(&path, base).unwrap_err().to_string().contains(flag)
                );
            }
        }
    });
}

#[test]
fn small_models_are_sharded_under_torchrun_and_transformers_opens_the_result() -> Result<()> {
    let cases = [(None, "full"), (Some(4), "lora")];
    if let Some(folder) = rank_folder() {
        let (base, world) = (Pretrained::open(&folder.to_string_lossy())?, World::join()?);
        return cases.into_iter().try_for_each(|(lora, name)| {
            let (recipe, out) = (recipe(lora, Precision::F32), folder.join(name));
            let new = || {
                let model = outline(|| base.load_for(&recipe, Cpu.into()))?;
                Finetune::new(
                    model,
                    text(3),
                    &recipe,
                    4,
                    Hardware::Sharded(&[own_device(&world)]),
                    false,
                )
            };
            let mut run = new()?;
            run.export(&base, &out.join("first"))?;
            let mut found = losses(&mut run, 2)?;
            run.save(&out.join("run"), "base")?;
            run = new()?;
            run.load(&out.join("run"), "base")?;
            found.push(run.step()?);
            run.export(&base, &out.join("last"))?;
            found.push(run.step()?);
            Ok(std::fs::write(out.join(world.rank().to_string()), format!("{found:?}"))?)
        });
    }
    let folder = tempfile::tempdir()?;
    small(folder.path())?;
    let results =
        cases.map(|(_, name)| ["first", "last"].map(|end| folder.path().join(name).join(end)));
    results.iter().flatten().try_for_each(std::fs::create_dir_all)?;
    torchrun(folder.path(), 0);
    assert!(results[0][1].join("model-00002-of-00002.safetensors").exists());
    for [first, last] in results {
        let found: Vec<f64> = serde_json::from_slice(&std::fs::read(last.with_file_name("1"))?)?;
        let arguments = [&*last.to_string_lossy(), &format!("{:?}", text(3)), "0.001"];
        let (expected, exported): (Vec<f64>, f64) = reference("finetune", &first, &arguments)?;
        assert_close(&found, &expected, 2e-4);
        assert_close(&found[3..], &[exported], 2e-5);
    }
    Ok(())
}

#[test]
fn smollm2_has_the_references_losses() -> Result<()> {
    let base = Pretrained::open(SMOL)?;
    agrees(&base, &recipe(Some(8), Precision::F32))?;
    agrees(&base, &Recipe { lr: None, ..recipe(None, Precision::F32) }).map(drop)
}
