//! Building a model for loading.

use std::cell::RefCell;
use std::panic;
use std::path::Path;

use typetorch::optim::AdamW;
use typetorch::prelude::*;
use typetorch::{Generator, nn};
use typetorch_tests::process::{self, alone};
use typetorch_tests::{commands::succeed, devices_but_mps};

use crate::support::*;

type Weight = Parameter<S1<4096>, f32, Cpu>;

fn weight() -> Weight {
    Parameter::normal(1.0, Cpu)
}

fn is_random(tensor: &tch::Tensor) -> bool {
    tensor.std(true).double_value(&[]) > 0.5
}

/// Checks that, from one seed, a build gives what `construct` and then a load give. `observe` reads
/// what is not among the model's tensors.
#[track_caller]
fn builds_as_it_loads<M: Parameters>(construct: impl Fn() -> M, observe: impl Fn(&M) -> Vec<f64>) {
    let folder = Folder::new();
    let path = folder.save(&construct());
    manual_seed(7);
    let mut loaded = construct();
    loaded.load(&path).unwrap();
    manual_seed(7);
    let built = open(&path).build(&construct).unwrap();
    assert!(state(&built) == state(&loaded) && observe(&built) == observe(&loaded));
}

/// Whether `body` leaves the generator where it was.
fn draws_nothing<R>(body: impl FnOnce() -> R) -> bool {
    let state = || Generator::of(Cpu).unwrap().state().unwrap().to_vec();
    let before = state();
    drop(body());
    state() == before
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
        let model = open(&path).build(|| Net::<f64>::new(device)).unwrap();
        assert_eq!((state(&model), model.trainable_count()), (state(&source), 18));
        let moved = open(&path).build(|| net().to_device(device).unwrap()).unwrap();
        assert_eq!(state(&moved), state(&source));
    }
}

#[test]
fn an_ordinary_constructor_draws_no_random_number() {
    alone(|| {
        let new = || {
            let mut layer = nn::Linear::<4, 3, Cpu>::new(Cpu);
            layer.freeze("bias").unwrap();
            layer.eval();
            let scaled: Weight =
                Parameter::new((Tensor::<S1<4096>, f32, _>::rand(Cpu) - 0.5) * 0.02);
            let (optimizer, norm) =
                (AdamW::new(&layer, 0.1).unwrap(), nn::LayerNorm::<3, Cpu>::new(Cpu));
            let table = WithTable { weight: weight(), table: Tensor::arange(Cpu) };
            (scaled.tied(), scaled, layer, optimizer, norm, table)
        };
        let (folder, source) = (Folder::new(), new());
        let path = folder.save(&source);
        assert!(draws_nothing(|| assert!(
            state(&open(&path).build(new).unwrap()) == state(&source)
        )));
        assert!(draws_nothing(|| open(&path).build(weight).unwrap_err()));
    });
}

#[test]
fn a_weight_that_the_file_does_not_cover_is_the_constructors_own() {
    alone(|| {
        let folder = Folder::new();
        let path = folder.save(&[weight()]);
        let new = || [weight(), Parameter::new(Tensor::<S1<4096>, f32, _>::randn(Cpu) * 2.0 + 1)];
        manual_seed(3);
        let expected = new();
        manual_seed(3);
        let model = open(&path).keep("1").build(new).unwrap();
        assert!(is_random(model[1].as_tch()) && model[1].equal(&expected[1]));
        says(open(&path).build(new).unwrap_err(), "missing from the file");
    });
}

#[test]
fn a_table_that_is_not_loaded_is_the_constructors_own() {
    type Table = Tensor<S1<4096>, f32, Cpu>;
    let tables: [fn(&Weight) -> Table; 10] = [
        |own| own.detach() * 2.0,
        |own| own.to_device(Cpu).unwrap().detach(),
        |own| own.detach().reshape(to![64, 64]).t().reshape(to![4096]),
        |own| Tensor::from_tch(tch::Tensor::cat(&[own.as_tch().detach()], 0)).unwrap(),
        |own| own.detach().rand_like(),
        |_| weight().detach(),
        |_| Tensor::randint(0..9, Cpu),
        |_| Tensor::from_tch(tch::Tensor::randn([4096], tch::kind::FLOAT_CPU)).unwrap(),
        |_| (manual_seed(7), weight().detach()).1,
        |_| (tch::manual_seed(8), weight().detach()).1,
    ];
    alone(|| {
        for table in tables {
            let new = || {
                let weight = weight();
                WithTable { table: table(&weight), weight }
            };
            builds_as_it_loads(new, |model| model.table.cast::<f64>().to_vec());
        }
    });
}

#[test]
fn a_constructor_reads_the_real_values_of_its_random_weights() {
    type Square = Parameter<S2<4, 4>, f32, Cpu>;
    let numbers: [fn(&Square) -> f64; 6] = [
        |own| {
            let mut elements = [0_f32; 16];
            own.as_tch().copy_data(&mut elements, 16);
            elements[0].into()
        },
        |own| own.as_tch().inverse().double_value(&[0, 0]),
        |own| 1.0 / f64::from(own.abs().max().item()),
        |own| own.to_vec()[3].into(),
        |own| {
            let tied = own.tied();
            std::thread::spawn(move || tied.sum().item()).join().unwrap().into()
        },
        |own| {
            let (folder, mut copy) = (Folder::new(), [Square::new(Tensor::zeros(Cpu))]);
            copy.load(folder.save(&[own])).unwrap();
            copy[0].sum().item().into()
        },
    ];
    alone(|| {
        for number in numbers {
            let new = || {
                let weight = Square::normal(1.0, Cpu);
                (number(&weight), weight)
            };
            builds_as_it_loads(new, |model| vec![model.0]);
        }
    });
}

#[test]
fn a_weight_that_outlives_a_failed_build_is_really_random() {
    let (folder, kept) = (Folder::new(), RefCell::new(None));
    let new = || [kept.borrow_mut().insert(weight()).tied()];
    says(open(&folder.save(&net())).build(new).unwrap_err(), "does not fit");
    assert!(is_random(kept.take().unwrap().as_tch()));
}

#[test]
#[cfg(target_os = "linux")]
fn small_models_take_about_their_own_size() {
    alone(|| {
        let (folder, new) = (Folder::new(), || nn::Linear::<4, 4, Cpu>::new(Cpu));
        let path = folder.save(&new());
        let build = |_| open(&path).build(new).unwrap();
        let (_warm, before) = (build(0), process::status_mib("VmRSS"));
        let models: Vec<_> = (0..500).map(build).collect();
        let grown = process::status_mib("VmRSS") - before;
        assert!(grown <= 3, "{grown} MiB for {} layers", models.len());
    });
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
    assert!(is_random(open(&folder.save(&new())).build(new).unwrap().unseen.as_tch()));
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
    let peak = || process::status_mib("VmHWM") as usize;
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

#[test]
fn a_fresh_head_has_its_seeded_values_though_the_loaded_weights_are_never_drawn() {
    fn check<T: Float>(elements: usize) {
        let new = || {
            let normal = || Parameter::<(Dyn,), T, _>::normal_sized([elements], 1.0, Cpu);
            let scaled = Tensor::<(Dyn,), T, _>::rand_sized([elements], Cpu) * 2.0;
            (normal(), scaled, Tensor::<S1<5>, T, _>::randn(Cpu) * 0.5, normal())
        };
        let (folder, next) = (Folder::new(), || Tensor::<S1<3>, f64, _>::randn(Cpu).to_vec());
        let path = folder.save(&new());
        manual_seed(1);
        let built = (open(&path).keep("2").build(new).unwrap().2.cast::<f64>().to_vec(), next());
        manual_seed(1);
        assert_eq!(built, (new().2.cast::<f64>().to_vec(), next()), "{elements} of {:?}", T::KIND);
    }
    alone(|| {
        for elements in [3, 9_983, 9_984, 39_000, 50_001] {
            for check in [check::<f32>, check::<f64>, check::<bf16>, check::<f16>] {
                check(elements);
            }
        }
    });
}
