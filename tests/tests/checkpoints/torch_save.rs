//! The files of `torch.save`: real ones, damaged ones, and pickles that are made to be large.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use proptest::prelude::*;
use typetorch::nn::{BatchNorm2d, Embedding, Linear};
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::commands::{checkout, succeed};
use typetorch_tests::{devices_but_mps, seeded};

use crate::support::*;

/// Each key's shape and values.
type Tensors = BTreeMap<String, (Vec<usize>, Vec<f64>)>;

/// The bytes of each file that the script writes, and what PyTorch says is in each checkpoint.
struct Written {
    files: BTreeMap<String, Vec<u8>>,
    expected: BTreeMap<String, Tensors>,
}

static WRITTEN: LazyLock<Written> = LazyLock::new(|| {
    let python = env::var_os("TYPETORCH_PYTHON").expect("`make test` sets up Python");
    let (folder, script) =
        (Folder::new(), checkout().join("tests/tests/checkpoints/torch_save.py"));
    let printed = succeed(Command::new(python).arg(script).current_dir(folder.path()));
    let paths =
        [folder.path(), &folder.join("sharded")].map(|folder| fs::read_dir(folder).unwrap());
    let files = paths.into_iter().flatten().flatten().filter_map(|entry| {
        Some((entry.file_name().into_string().unwrap(), fs::read(entry.path()).ok()?))
    });
    Written { files: files.collect(), expected: serde_json::from_str(&printed).unwrap() }
});

fn open(name: &str) -> Checkpoint<'static> {
    Checkpoint::from_bytes(&WRITTEN.files[name]).unwrap()
}

fn contents(file: &Checkpoint<'_>, device: AnyDevice) -> Tensors {
    let read = |key: &str| {
        let tensor = file.tensor::<AnyShape, AnyDType, _>(key, device).unwrap();
        let host = tensor.as_tch().to(tch::Device::Cpu);
        (tensor.shape(), values(&if host.is_complex() { host.view_as_real() } else { host }))
    };
    file.tensors().iter().map(|stored| (stored.key().into(), read(stored.key()))).collect()
}

type Model = (Embedding<5, 4, Cpu>, BatchNorm2d<2, Cpu>, Linear<4, 5, Cpu>);

fn model() -> Model {
    let table = Embedding::new(Cpu);
    let head = Linear { weight: table.weight.tied(), bias: None };
    (table, BatchNorm2d::new(Cpu), head)
}

#[test]
fn every_tensor_has_pytorchs_values_from_a_file_and_from_memory() {
    let folder = Folder::new();
    for (name, expected) in WRITTEN.expected.iter().filter(|(name, _)| *name != "sharded") {
        let file = Checkpoint::open(folder.write(name, &WRITTEN.files[name])).unwrap();
        assert_eq!(&contents(&file, HOST), expected, "{name}");
        for device in devices_but_mps() {
            assert_eq!(&contents(&open(name), device), expected, "{name} on {device}");
        }
    }
    assert!(!std::path::Path::new("executed").exists());
}

#[test]
fn a_model_loads_with_its_tie_from_a_state_dict_a_whole_run_and_shards() {
    let (single, sharded) = (Folder::new(), Folder::new());
    single.write("pytorch_model.bin", &WRITTEN.files["state.pt"]);
    single.write("training_args.bin", &WRITTEN.files["module.pt"]);
    for (name, bytes) in WRITTEN.files.iter().filter(|(name, _)| name.starts_with("pytorch_model"))
    {
        sharded.write(name, bytes);
    }
    let run = |name| open(name).strip_prefix("model").ignore("optimizer").ignore("kept");
    let folders = [single.path(), sharded.path()].map(|path| Checkpoint::open(path).unwrap());
    for file in folders.into_iter().chain([run("run.pth"), run("run_old.pth")]) {
        let loaded = state(&file.build(model).unwrap());
        assert_eq!(loaded.len(), 6);
        for (path, values) in loaded {
            assert_eq!(values, WRITTEN.expected["state.pt"][&path].1, "{path}");
        }
    }
}

#[test]
fn views_load_into_one_model_with_a_cast() {
    let mut expected = WRITTEN.expected["views.pt"].clone();
    expected.remove("conjugate");
    let zeros = |shape: &Vec<usize>| Tensor::<AnyShape, f64, _>::zeros_sized(shape, Cpu);
    let mut model =
        BTreeMap::from_iter(expected.iter().map(|(key, (shape, _))| (key.clone(), zeros(shape))));
    open("views.pt").ignore("conjugate").load(&mut model).unwrap();
    assert_eq!(
        state(&model),
        expected.into_iter().map(|(key, (_, values))| (key, values)).collect()
    );
}

#[test]
fn dtypes_and_plain_values_are_listed() {
    let file = open("dtypes.pt");
    let dtype = |key| {
        let stored = file.tensors().iter().find(|stored| stored.key() == key).unwrap();
        (stored.shape(), stored.dtype(), stored.dtype_name())
    };
    assert_eq!(dtype("bfloat16"), (&[3][..], Some(Kind::BFloat16), "bf16".into()));
    assert_eq!(dtype("uint32"), (&[3][..], None, "U32".into()));
    let run = open("run.pth");
    assert_eq!([&run.metadata()["epoch"], &run.metadata()["best"]], ["3", "0.25"]);
}

#[test]
fn what_is_neither_a_tensor_nor_a_container_is_named() {
    let refusal = |bytes: &[u8]| Checkpoint::from_bytes(bytes).unwrap_err();
    says(refusal(&WRITTEN.files["module.pt"]), "holds a `torch.nn.modules.container.Sequential`");
    says(
        refusal(b"\x80\x04\x95\x07\0\0\0\0\0\0\0]\x94K\x01a\x94."),
        "not one that `torch.save` wrote",
    );
    let run = open("run.pth");
    says(run.tensor::<AnyShape, f32, _>("hook", Cpu).unwrap_err(), ".system`");
    let mut model = BTreeMap::from([("sparse", Tensor::<S2<4, 6>, f32, _>::zeros(Cpu))]);
    says(run.load(&mut model).unwrap_err(), "sparse: torch._utils._rebuild_sparse_tensor");
}

/// A file of the older format around this pickle, with no storages.
fn around(pickle: &[u8]) -> Vec<u8> {
    let magic = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N.";
    [magic, pickle, b".]."].concat()
}

#[test]
fn a_pickle_that_is_too_deep_or_unfolds_too_far_is_refused() {
    let open = |pickle: &[u8]| Checkpoint::from_bytes(around(pickle));
    let nested = |depth| [&b"N"[..], &b"\x85".repeat(depth)].concat();
    assert!(open(&nested(64)).is_ok());
    says(open(&nested(200_000)).unwrap_err(), "nest more than 64 deep");
    says(open(b"]2a").unwrap_err(), "nest more than 64 deep");
    // Each level holds the last twice.
    says(open(&[&b"N"[..], &b"2\x86".repeat(60)].concat()).unwrap_err(), "unfolds to more than");
    says(open(b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f").unwrap_err(), "ends too soon");
}

/// Opens `bytes` and reads what they hold. Any of that may fail, and none may panic.
fn read_all(bytes: Vec<u8>) -> bool {
    let Ok(file) = Checkpoint::from_bytes(bytes) else { return false };
    let small =
        file.shapes().filter(|(_, shape)| shape.iter().map(|&n| n as f64).product::<f64>() < 1e5);
    small.for_each(|(key, _)| drop(file.tensor::<AnyShape, AnyDType, _>(key, Cpu)));
    true
}

#[test]
fn a_file_that_is_cut_short_anywhere_is_refused() {
    for bytes in ["views.pt", "views_old.pt"].map(|name| &WRITTEN.files[name]) {
        assert!((0..bytes.len()).step_by(7).all(|len| !read_all(bytes[..len].into())));
    }
}

/// `TYPETORCH_FUZZ_CASES` asks for a longer run.
fn cases() -> u32 {
    env::var("TYPETORCH_FUZZ_CASES").map_or(1500, |cases| cases.parse().unwrap())
}

proptest! {
    #![proptest_config(seeded(cases()))]

    #[test]
    fn no_damage_to_a_file_causes_a_panic(
        name in prop::sample::select(&["views.pt", "views_old.pt", "dtypes.pt", "run_old.pth", "run_protocol_5.pth"][..]),
        changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let mut bytes = WRITTEN.files[name].clone();
        changes.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
        read_all(bytes);
    }

    #[test]
    fn no_sequence_of_instructions_causes_a_panic(
        pickle in prop::collection::vec(prop::sample::select(&b"NK](})tldasueRQb012qh\x94\x85\x86\x87\x81\x93\x8c\0\x01"[..]), 0..24),
    ) {
        read_all(around(&pickle));
    }
}
