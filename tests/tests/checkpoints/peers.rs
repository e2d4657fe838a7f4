//! Both directions with the real programs: PyTorch and tch's `VarStore`.

use std::collections::BTreeMap;
use std::process::Command;

use typetorch::nn;
use typetorch::prelude::*;
use typetorch::tch::nn::{self as plain, VarStore};
use typetorch_tests::commands::{checkout, succeed};

use crate::support::*;

/// The twin of `Model` in `peer.py`.
#[derive(Parameters)]
struct Model {
    wte: nn::Embedding<5, 4, Cpu>,
    h: Vec<nn::Linear<4, 4, Cpu>>,
    norm: nn::BatchNorm2d<2, Cpu>,
    head: Head,
}

#[derive(Parameters)]
struct Head {
    weight: Parameter<S2<5, 4>, f32, Cpu>,
}

fn model() -> Model {
    let wte = nn::Embedding::new(Cpu);
    let head = Head { weight: wte.weight.tied() };
    let h = vec![nn::Linear::new(Cpu), nn::Linear::new(Cpu)];
    Model { wte, h, norm: nn::BatchNorm2d::new(Cpu), head }
}

#[test]
fn pytorch_loads_ours_and_we_load_pytorchs() {
    let python = std::env::var_os("TYPETORCH_PYTHON").expect("`make test` sets up Python");
    let (folder, ours) = (Folder::new(), model());
    ours.save(folder.join("ours.safetensors")).unwrap();
    let script = checkout().join("tests/tests/checkpoints/peer.py");
    let printed = succeed(Command::new(python).arg(script).current_dir(folder.path()));
    let seen: BTreeMap<String, BTreeMap<String, Vec<f32>>> =
        serde_json::from_str(&printed).unwrap();
    let widen = |(key, values): (&String, &Vec<f32>)| {
        (key.clone(), values.iter().map(|&value| value.into()).collect())
    };
    let seen = |name: &str| seen[name].iter().map(widen).collect::<BTreeMap<_, Vec<f64>>>();

    assert_eq!(state(&ours), seen("ours"));
    for (name, expected) in
        [("tied", "theirs"), ("both", "theirs"), ("sharded", "theirs"), ("bf16", "rounded")]
    {
        let loaded = Checkpoint::open(folder.join(name)).unwrap().build(model).unwrap();
        assert_eq!(state(&loaded), seen(expected), "{name}");
    }
}

#[test]
fn a_var_store_loads_ours_and_we_load_a_var_stores() {
    let (folder, mut store) = (Folder::new(), VarStore::new(tch::Device::Cpu));
    let linear = plain::linear(store.root() / 0, 2, 3, Default::default());
    let theirs = || [values(&linear.ws), values(linear.bs.as_ref().unwrap())];
    let ours = |layer: &Layer| [values(layer.weight.as_tch()), values(layer.bias.as_tch())];

    let mut model = [Layer::new(HOST)];
    store.save(folder.join("store.safetensors")).unwrap();
    model.load(folder.join("store.safetensors")).unwrap();
    assert_eq!(ours(&model[0]), theirs());

    let other = [Layer::new(HOST)];
    store.load(folder.save(&other)).unwrap();
    assert_eq!(theirs(), ours(&other[0]));

    store.save(folder.join("store.ot")).unwrap();
    says(refusal(&mut model, folder.join("store.ot")), "`VarStore`");
}
