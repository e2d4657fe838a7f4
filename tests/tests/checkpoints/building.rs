//! Building a model for loading.

use std::cell::Cell;
use std::panic;
use std::path::Path;

use typetorch::nn;
use typetorch::prelude::*;
use typetorch_tests::{commands::succeed, devices_but_mps};

use crate::support::*;

type Weight = Parameter<S1<4096>, f32, Cpu>;

fn weight() -> Weight {
    Parameter::normal(1.0, Cpu)
}

fn is_random(tensor: &tch::Tensor) -> bool {
    tensor.std(true).double_value(&[]) > 0.5
}

/// The model, and how often `construct` ran.
fn build<M: Parameters>(checkpoint: Checkpoint, construct: impl Fn() -> M) -> (M, usize) {
    let runs = Cell::new(0);
    let counted = || {
        runs.set(runs.get() + 1);
        construct()
    };
    (checkpoint.build(counted).unwrap(), runs.get())
}

fn open(path: &Path) -> Checkpoint<'static> {
    Checkpoint::open(path).unwrap()
}

#[derive(Parameters)]
struct WithTable {
    weight: Weight,
    #[typetorch(transient)]
    table: Tensor<S1<4096>, f32, Cpu>,
}

#[test]
fn a_built_model_equals_a_loaded_one_on_every_device() {
    let (folder, source) = (Folder::new(), net());
    let path = folder.save(&source);
    for device in devices_but_mps() {
        let (model, runs) = build(open(&path), || Net::<f64>::new(device));
        assert_eq!((state(&model), runs, model.trainable_count()), (state(&source), 1, 18));
        let (moved, runs) = build(open(&path), || net().to_device(device).unwrap());
        assert_eq!((state(&moved), runs), (state(&source), 1));
    }
}

#[test]
fn building_draws_no_random_number() {
    let Some(path) = child_path() else {
        let folder = Folder::new();
        let path = folder.save(&(weight(), nn::Linear::<4, 3, Cpu>::new(Cpu)));
        return says(succeed(&mut child(&path, "")), "1 passed");
    };
    manual_seed(1);
    let expected = values(weight().as_tch());
    manual_seed(1);
    drop(build(open(&path), || (weight(), nn::Linear::<4, 3, Cpu>::new(Cpu))));
    assert!(values(weight().as_tch()) == expected);
}

#[test]
fn a_weight_that_the_file_does_not_cover_is_really_random() {
    let folder = Folder::new();
    let path = folder.save(&[weight()]);
    let (model, _) = build(open(&path).keep("1"), || [weight(), weight()]);
    assert!(is_random(model[1].as_tch()));
    says(open(&path).build(|| [weight(), weight()]).unwrap_err(), "missing from the file");
}

#[test]
fn what_is_computed_from_a_random_weight_and_not_loaded_is_really_random() {
    let folder = Folder::new();
    let path = folder.save(&WithTable { weight: weight(), table: Tensor::zeros(Cpu) });
    let tables: [fn(&Weight) -> _; 4] = [
        |own| own.detach() * 2.0,
        |own| own.to_device(Cpu).unwrap().detach(),
        |_| weight().detach(),
        |_| weight().detach() * 2.0,
    ];
    for table in tables {
        let (model, runs) = build(open(&path), || {
            let weight = weight();
            WithTable { table: table(&weight), weight }
        });
        assert!(is_random(model.table.as_tch()) && runs == 2);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_transient_table_that_owes_nothing_to_chance_costs_no_second_run() {
    let (folder, new) =
        (Folder::new(), || WithTable { weight: weight(), table: Tensor::arange(Cpu) });
    let (model, runs) = build(open(&folder.save(&new())), new);
    assert_eq!((runs, values(model.table.as_tch())[5]), (1, 5.0));
}

#[test]
fn a_weight_that_the_walk_cannot_see_is_really_random() {
    #[derive(Parameters)]
    struct Hidden {
        seen: Weight,
        #[typetorch(skip, unchecked)]
        unseen: std::rc::Rc<Weight>,
    }
    let (folder, new) = (Folder::new(), || Hidden { seen: weight(), unseen: weight().into() });
    assert!(is_random(build(open(&folder.save(&new())), new).0.unseen.as_tch()));
}

#[test]
fn a_constructor_that_fails_or_panics_leaves_the_thread_as_it_was() {
    let folder = Folder::new();
    let path = folder.save(&[weight()]);
    let failed =
        open(&path).try_build(|| -> anyhow::Result<[Weight; 1]> { anyhow::bail!("no config") });
    says(failed.unwrap_err(), "no config");
    assert!(panic::catch_unwind(|| open(&path).build(|| -> Weight { panic!() }).is_ok()).is_err());
    assert!(is_random(weight().as_tch()));
}

#[test]
#[cfg(target_os = "linux")]
fn a_load_takes_the_models_size_in_memory_and_a_save_next_to_nothing() {
    let new = || [0; 4].map(|_| Parameter::<S2<3000, 3000>, f32, Cpu>::uniform(1.0, Cpu));
    let Some(path) = child_path() else {
        let folder = Folder::new();
        let wide = [0; 4]
            .map(|_| tch::Tensor::ones([3000, 3000], (tch::Kind::BFloat16, tch::Device::Cpu)));
        return says(succeed(&mut child(&folder.save(&wide), "")), "1 passed");
    };
    let peak = || typetorch_tests::process::status_mib("VmHWM") as usize;
    let before = peak();
    let model = open(&path).build(new).unwrap();
    model.save(&path).unwrap();
    let size = model.parameter_count() * 4 / (1 << 20);
    assert!(
        (size - 8..size + 32).contains(&(peak() - before)),
        "{} MiB for {size}",
        peak() - before
    );
}
