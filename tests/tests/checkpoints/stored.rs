//! Plain fields that are marked `stored`, and the random generators.

use std::collections::{BTreeMap, HashSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use typetorch::checkpoint::SaveOptions;
use typetorch::prelude::*;
use typetorch_tests::{devices, process::alone};

use crate::support::*;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
struct Progress {
    best: f64,
    order: Vec<usize>,
    seen: HashSet<String>,
    counts: BTreeMap<(u8, i128), Option<f32>>,
}

#[derive(ToDevice, Parameters)]
struct Run<P: Clone + Sync = Progress> {
    model: Net,
    #[typetorch(stored, rename = "global_step")]
    step: u64,
    #[typetorch(stored)]
    progress: P,
}

fn run<P: Clone + Sync>(step: u64, progress: P) -> Run<P> {
    Run { model: net(), step, progress }
}

#[test]
fn any_value_comes_back_exactly_and_is_no_tensor() -> Result<()> {
    let counts = [((1, i128::MIN), Some(0.1)), ((2, 0), None)].into();
    let seen = ["a\n", "é", ""].map(String::from).into();
    let progress = Progress { best: f64::INFINITY, order: (0..9000).rev().collect(), seen, counts };
    let (folder, saved) = (Folder::new(), run(u64::MAX, progress.clone()).to_device(CpuN::<1>)?);
    assert_eq!((saved.named_buffers().len(), saved.tensor_table()?.len()), (1, 5));

    saved.save_with(
        folder.path(),
        &SaveOptions::new().add_prefix("run").dtype::<bf16>().max_shard_size(400),
    )?;
    let built = Checkpoint::open(folder.path())?
        .strip_prefix("run")
        .build(|| run(0, Progress::default()))?;
    assert_eq!((built.step, built.progress), (u64::MAX, progress));
    Ok(())
}

#[test]
fn none_is_left_at_its_default_unless_the_load_is_told_to() -> Result<()> {
    #[derive(Clone, Default, Deserialize, Serialize)]
    struct Old {
        epoch: u32,
    }
    #[derive(Clone, Default, Deserialize, Serialize)]
    struct New {
        epoch: u32,
        best: Option<f64>,
    }
    let folder = Folder::new();
    let (path, mut new) = (folder.save(&run(7, vec![Old { epoch: 2 }])), run(0, Vec::<New>::new()));
    says(refusal(&mut new, &path), "`progress.*.best`: the file lacks this part");
    says(refusal(&mut run(0, String::new()), &path), "`progress`: cannot read this field");
    says(refusal(&mut net(), &path), "global_step");
    assert_eq!((new.step, new.progress.len()), (0, 0));
    assert_eq!(Checkpoint::open(&path)?.load_partial(&mut new)?.missing, ["progress.*.best"]);
    assert_eq!((new.step, new.progress[0].epoch), (7, 2));
    says(
        refusal(&mut run(0, vec![Old::default()]), folder.save(&new)),
        "only the file has this part",
    );

    let (path, mut fresh) = (folder.save(&run(7, ()).part("model")?), run(1, 5));
    assert_eq!(fresh.load(&path).unwrap_err().missing_keys(), ["global_step", "progress"]);
    Checkpoint::open(&path)?.keep("global_step").keep("progress").load(&mut fresh)?;
    // A load that is refused for a tensor changes no field.
    let path = folder.save(&(run(9, 9), net()));
    assert!(Checkpoint::open(path)?.strip_prefix("0").load(&mut fresh).is_err());
    assert_eq!((fresh.step, fresh.progress), (1, 5));
    Ok(())
}

#[test]
fn damaged_bytes_are_refused() {
    let folder = Folder::new();
    let with = |bytes: &[u8]| folder.save(&(tch::Tensor::from_slice(bytes),));
    #[derive(Parameters)]
    struct Field(#[typetorch(stored)] serde_json::Value);
    let endless = [&[0x9b][..], &[0x7f; 8]].concat();
    for (bytes, cause) in [
        (&[][..], "damaged"),
        (&[1, 1], "further bytes"),
        (&[0x81; 9999], "deep"),
        (&endless, "damaged"),
    ] {
        says(refusal(&mut Field(0.into()), with(bytes)), cause);
    }
    says(refusal(&mut Field(0.into()), folder.save(&(tch::Tensor::from(1.0),))), "has a tensor");
}

#[test]
fn every_devices_generator_goes_on_from_the_save() {
    alone(|| {
        let draw = |device| Tensor::<S1<5>, f32>::randn(device).dropout(0.5, true).to_vec();
        let (folder, draws) = (Folder::new(), || Vec::from_iter(devices().into_iter().map(draw)));
        let (_, path, expected) = (draws(), folder.save(&(RngState, net())), draws());
        manual_seed(5);
        let _ = Checkpoint::open(&path).unwrap().build(|| (RngState, net())).unwrap();
        assert_eq!(draws(), expected);
    });
}
