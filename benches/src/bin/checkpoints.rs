//! Loading and saving on the CPU, against tch's `VarStore` and PyTorch.

use std::{env, fs::File};

use anyhow::Result;
use typetorch::prelude::*;
use typetorch::tch::nn::VarStore;
use typetorch_benches::peer::{Peer, python};
use typetorch_benches::shapes;
use typetorch_benches::timing::{race, report, timed};

/// `target` is how many times faster than `VarStore::load` a load must be.
fn compare(name: &str, shapes: &[Vec<i64>], runs: usize, target: f64) -> Result<()> {
    let new = || -> Vec<Parameter<AnyShape, f32, Cpu>> {
        let sizes = |shape: &Vec<i64>| shape.iter().map(|&size| size as usize).collect::<Vec<_>>();
        shapes.iter().map(|shape| Parameter::uniform_sized(sizes(shape), 1.0, Cpu)).collect()
    };
    // The system's temporary folder may be in memory, where a sync costs nothing.
    let folder = tempfile::tempdir_in(env::current_exe()?.with_file_name(""))?;
    let [source, ours, theirs] =
        ["source", "ours", "tch"].map(|name| folder.path().join(format!("{name}.safetensors")));
    let mut model = new();
    model.save(&source)?;
    let mut store = VarStore::new(tch::Device::Cpu);
    for (index, shape) in shapes.iter().enumerate() {
        drop(store.root().zeros(&index.to_string(), shape));
    }

    let pytorch = Peer::start(python(include_str!("../../peers/checkpoints.py"))?.arg(&source))?;
    // Its start would slow whatever is timed meanwhile.
    pytorch.ask::<f64>("load")?;

    println!("Checkpoints of the {name} model; loads are from the page cache");
    let [load, build, tch, torch] = race(
        runs,
        [
            &mut || timed(|| model.load(&source)),
            &mut || timed(|| Checkpoint::open(&source)?.build(new)),
            &mut || timed(|| store.load(&source)),
            &mut || pytorch.ask("load"),
        ],
    )?;
    report("construct and load", build, ("VarStore::load alone", tch), Some(target));
    report("load into existing weights", load, ("VarStore::load", tch), Some(target));
    report("load into existing weights", load, ("PyTorch", torch), Some(1.0));

    let save_store = || -> Result<()> {
        store.save(&theirs)?;
        Ok(File::open(&theirs)?.sync_all()?)
    };
    let [save, peers @ ..] = race(
        runs.div_ceil(3),
        [
            &mut || timed(|| model.save(&ours)),
            &mut || timed(save_store),
            &mut || pytorch.ask("save_file"),
            &mut || pytorch.ask("torch.save"),
        ],
    )?;
    for peer in ["VarStore::save", "safetensors' save_file", "torch.save"].into_iter().zip(peers) {
        report("save and sync", save, peer, Some(1.0));
    }
    Ok(())
}

fn main() -> Result<()> {
    compare("large", &shapes::large(), 3, 5.0)?;
    compare("small", &shapes::small(), 15, 2.0)
}
