//! Weights that rest in a file: the tree's calls on them, and what happens to the file meanwhile.

use std::fs;
use std::time::{Duration, SystemTime};

use typetorch::checkpoint::SaveOptions;
use typetorch::nn::{LinearOf, LoraLinearOf};
use typetorch::{ErrorKind, Result, prelude::*};
use typetorch_tests::devices_but_mps;
use typetorch_tests::process::{alone, status_mib};

use crate::model::{BLOCK, CPU, Net, Saved, assert_close, spread, values};

fn in_file(device: AnyDevice) -> Budgets {
    Budgets::free().on(device, 1 << 30).pin("", Place::File)
}

fn offloaded(saved: &Saved, device: AnyDevice) -> Net {
    let mut model = saved.resting();
    spread(&mut model, in_file(device));
    assert!(in_memory(&model) < BLOCK);
    model
}

fn in_memory(model: &Net) -> u64 {
    model.bytes_per_device().unwrap().values().sum::<usize>() as u64
}

#[test]
fn a_file_that_changes_is_an_error_until_it_is_loaded_again() {
    type Change = fn(&Saved, &Saved);
    let changes: [(&str, Change); 4] = [
        ("was replaced", |own, other| fs::rename(&other.path, &own.path).unwrap()),
        ("No such file", |own, _| fs::remove_file(&own.path).unwrap()),
        ("shrank", |own, _| {
            fs::File::options().write(true).open(&own.path).unwrap().set_len(999).unwrap()
        }),
        ("was written to", |own, other| {
            fs::write(&own.path, fs::read(&other.path).unwrap()).unwrap();
            let later = SystemTime::now() + Duration::from_secs(1);
            fs::File::open(&own.path).unwrap().set_modified(later).unwrap();
        }),
    ];
    for device in devices_but_mps() {
        for (expected, change) in changes {
            let (saved, fresh) = (Saved::new(3), Saved::new(3));
            let mut model = offloaded(&saved, device);
            assert_close(&model.infer().unwrap(), &saved.whole().infer().unwrap());
            change(&saved, &Saved::new(3));
            for error in [model.infer().unwrap_err(), model.to_device(Cpu).err().unwrap()] {
                let text = error.to_string();
                assert!(text.contains(expected) && text.contains("model.safetensors"), "{text}");
                assert_eq!(error.kind(), ErrorKind::Io);
            }
            model.load(&fresh.path).unwrap();
            assert_close(&model.infer().unwrap(), &fresh.whole().infer().unwrap());
            assert!(in_memory(&model) < BLOCK);
        }
    }
}

#[test]
fn it_saves_also_over_its_own_file_and_rests_in_shards_of_another_dtype() -> Result<()> {
    for device in devices_but_mps() {
        let (saved, folder) = (Saved::new(3), tempfile::tempdir().unwrap());
        let (mut model, mut whole) = (offloaded(&saved, device), saved.whole());
        let bytes = fs::read(&saved.path).unwrap();
        model.save(&saved.path)?;
        assert!(fs::read(&saved.path).unwrap() == bytes);
        assert_close(&model.infer()?, &whole.infer()?);

        let shards = SaveOptions::new().dtype::<bf16>().max_shard_size(BLOCK / 2);
        for _ in 0..2 {
            model.save_with(&folder, &shards)?;
            assert_close(&model.infer()?, &whole.infer()?);
            model.load(&folder)?;
            whole.load(&folder)?;
        }
        assert_close(&model.infer()?, &whole.infer()?);
        assert!(in_memory(&model) < BLOCK);
    }
    Ok(())
}

#[test]
fn the_trees_calls_give_what_they_give_in_memory() -> Result<()> {
    type Call = fn(&mut Net, &Saved) -> Result<()>;
    let calls: [Call; 9] = [
        |model, _| model.map_parameters(|_, x| x * 0.5),
        |model, other| model.lerp_towards(&other.resting(), 0.25),
        |model, other| model.zip_tensors(&other.whole(), |_, own, other| *own += other),
        |model, other| Checkpoint::from_bytes(fs::read(&other.path).unwrap())?.load(model),
        |model, _| model.map_tensors(|_, x| x * 2).map(|new| *model = new),
        |model, _| model.to_device(AnyDevice::Cpu(1)).map(|new| *model = new),
        |model, _| model.part_mut("blocks.1")?.move_to(CpuN::<2>),
        |model, _| model.train_for(2).map(drop),
        |model, _| {
            model.add_adapters()?;
            model.visit_modules(|_, layer: &mut LoraLinearOf<Dyn, Dyn, AnyDevice>| layer.merge())
        },
    ];
    let (saved, other) = (Saved::new(2), Saved::new(2));
    for device in devices_but_mps() {
        for (index, call) in calls.iter().enumerate() {
            println!("call {index} on {device}");
            let (mut model, mut whole) = (offloaded(&saved, device), saved.whole());
            spread(&mut whole, Budgets::free().on(CPU, 1 << 30));
            call(&mut model, &other).and(call(&mut whole, &other))?;
            assert_close(&values(&model), &values(&whole));
            assert_close(&model.infer()?, &whole.infer()?);
        }
        let model = offloaded(&saved, device);
        assert!(model.summary().to_string().contains("195.0 KiB in a file"));
        let shared = Shared::new(model)?;
        let infer = || shared.instance()?.infer();
        let results = std::thread::scope(|s| [s.spawn(infer), s.spawn(infer)].map(|x| x.join()));
        for result in results {
            assert_close(&result.unwrap()?, &saved.whole().infer()?);
        }
    }
    Ok(())
}

#[test]
fn only_a_weight_that_is_as_its_file_has_it_goes_back_there() -> Result<()> {
    let saved = Saved::new(3);
    let mut model = saved.whole();
    model.part_mut("blocks.1")?.map_parameters(|_, x| x * 2.0)?;
    let expected = model.infer()?;
    spread(&mut model, in_file(CPU));
    assert_eq!((in_memory(&model) / BLOCK, model.infer()?), (1, expected));

    let mut model = saved.whole();
    drop(model.flatten_parameters()[0].as_tch().data().fill_(1.0));
    let (expected, plan) = (model.infer()?, Plan::for_inference(&model, &in_file(CPU))?);
    let error = plan.apply(&mut model).unwrap_err();
    assert!(error.path() == Some("table.weight") && error.to_string().contains("other values"));
    assert_eq!(model.infer()?, expected);
    Ok(())
}

#[test]
fn what_the_file_does_not_supply_stays_in_memory() -> Result<()> {
    let (saved, mut model) = (Saved::new(2), outline(|| Net::new(2)));
    let plan = Plan::for_inference(&model, &in_file(CPU))?;
    Checkpoint::open(&saved.path)?.keep("blocks.1.linear").load(&mut model)?;
    let expected = model.to_device(CPU)?.infer()?;
    plan.apply(&mut model)?;
    assert_eq!((in_memory(&model) / BLOCK, model.infer()?), (1, expected));
    Ok(())
}

#[test]
fn a_large_model_loads_runs_and_saves_in_little_memory() {
    alone(|| {
        let folder = tempfile::tempdir().unwrap();
        let [path, copy] = ["model", "copy"].map(|name| folder.path().join(name));
        let layer = || LinearOf::<Dyn, Dyn> {
            weight: Parameter::new(Tensor::full_sized([1024, 1024], 1.0 / 1024.0, CPU)),
            bias: None,
        };
        let before = status_mib("VmHWM");
        let mut model = outline(|| [(); 64].map(|()| Stage::new(layer())));
        model.save(&path).and_then(|()| model.load(&path)).unwrap();
        let plan = Plan::for_inference(&model, &"cpu=20MiB".parse().unwrap()).unwrap();
        plan.apply(&mut model).unwrap();
        let mut x = Tensor::<(Dyn,), f32>::ones_sized([1024], CPU);
        for stage in &model {
            x = stage.run(&x, |layer, x| layer.forward(x)).unwrap();
        }
        assert_eq!(x.sum().item(), 1024.0);
        model.save(&copy).unwrap();
        assert!(status_mib("VmHWM") - before < 80, "{}", status_mib("VmHWM") - before);
    });
}
