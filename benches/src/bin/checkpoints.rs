//! Loading and saving on the CPU, against tch's `VarStore` and PyTorch.
//!
//! A model is constructed and loaded once, in a process that has been idle for 5 s, and each of its weights is
//! then read. Loads into existing weights, and saves, are repeated.

use std::process::Command;
use std::{env, fs::File, io, path::Path, thread};

use anyhow::Result;
use rustix::fs::{Advice, fadvise};
use typetorch::prelude::*;
use typetorch::tch::nn::VarStore;
use typetorch_benches::peer::{Peer, python};
use typetorch_benches::shapes;
use typetorch_benches::timing::{IDLE, RUNS, Ratios, race, timed};

fn store(shapes: &[Vec<i64>]) -> VarStore {
    let store = VarStore::new(tch::Device::Cpu);
    for (index, shape) in shapes.iter().enumerate() {
        drop(store.root().uniform(&index.to_string(), shape, -1.0, 1.0));
    }
    store
}

/// This program's part as the `contender` that constructs and loads.
fn construct(contender: &str, file: &Path) -> Result<()> {
    let mut shapes = Vec::from_iter(Checkpoint::open(file)?.shapes().map(|(key, shape)| {
        (key.parse::<usize>().ok(), Vec::from_iter(shape.iter().map(|&size| size as i64)))
    }));
    shapes.sort();
    let shapes = Vec::from_iter(shapes.into_iter().map(|(_, shape)| shape));
    let read = |weight: &tch::Tensor| drop(no_grad(|| weight.sum(None)));
    println!("ready");
    io::stdin().read_line(&mut String::new())?;
    let time = match contender {
        "ours" => timed(|| {
            let model = Checkpoint::open(file)?.build(|| shapes::model(&shapes));
            model.inspect(|model| model.iter().for_each(|weight| read(weight.as_tch())))
        }),
        _ => timed(|| {
            let mut store = store(&shapes);
            store.load(file).map(|()| (store.trainable_variables().iter().for_each(read), store))
        }),
    };
    time.map(|time| println!("{time}"))
}

/// The times of typetorch, tch, PyTorch, and PyTorch with a mapped file.
fn construct_once(file: &Path, is_cold: bool) -> Result<[f64; 4]> {
    let time = |contender| {
        let mut command = match contender {
            "ours" | "tch" => Command::new(env::current_exe()?),
            _ => python(include_str!("../../peers/construct.py"))?,
        };
        let peer = Peer::start(command.arg(contender).arg(file))?;
        peer.receive::<String>()?;
        match is_cold {
            true => fadvise(File::open(file)?, 0, None, Advice::DontNeed)?,
            false => drop(io::copy(&mut File::open(file)?, &mut io::sink())?),
        }
        thread::sleep(IDLE);
        peer.ask::<f64>("go")
    };
    Ok([time("ours")?, time("tch")?, time("usual")?, time("mapped")?])
}

fn compare(name: &str, shapes: &[Vec<i64>], runs: usize) -> Result<()> {
    // The system's temporary folder may be in memory, where a sync costs nothing.
    let folder = tempfile::tempdir_in(env::current_exe()?.with_file_name(""))?;
    let [source, ours, theirs] =
        ["source", "ours", "tch"].map(|name| folder.path().join(format!("{name}.safetensors")));
    let (mut model, mut store) = (shapes::model(shapes), store(shapes));
    model.save(&source)?;

    let mut rows: [[Ratios; 3]; 4] = Default::default();
    for _ in 0..RUNS {
        let [warm, cold] = [construct_once(&source, false)?, construct_once(&source, true)?];
        // While it lives, it has the file mapped, and the page cache cannot let go of that.
        let pytorch =
            Peer::start(python(include_str!("../../peers/checkpoints.py"))?.arg(&source))?;
        pytorch.ask::<f64>("load")?;
        let loads = race(
            runs,
            [
                &mut || timed(|| model.load(&source)),
                &mut || timed(|| store.load(&source)),
                &mut || pytorch.ask("load"),
            ],
        )?;
        let save_store = || -> Result<()> {
            store.save(&theirs)?;
            Ok(File::open(&theirs)?.sync_all()?)
        };
        let saves = race(
            runs.div_ceil(3),
            [
                &mut || timed(|| model.save(&ours)),
                &mut || timed(save_store),
                &mut || pytorch.ask("save_file"),
                &mut || pytorch.ask("torch.save"),
            ],
        )?;
        let (loads, saves) = (loads.map(|times| times.median), saves.map(|times| times.median));
        for (row, times) in rows.iter_mut().zip([&warm[..], &cold, &loads, &saves]) {
            row.iter_mut()
                .zip(&times[1..])
                .for_each(|(ratios, &theirs)| ratios.add(times[0], theirs));
        }
    }
    println!("The {name} model: our time, and our speed against tch, PyTorch, and a third");
    let titles = [
        "construct and load, from the page cache; the third maps the file",
        "the same from the disk",
        "load into existing weights",
        "save and sync; PyTorch is safetensors, and the third `torch.save`",
    ];
    for (title, [tch, torch, third]) in titles.iter().zip(&rows) {
        println!("| {title} | {tch} | {} | {} |", torch.range(), third.range());
    }
    Ok(())
}

fn main() -> Result<()> {
    if let [contender, file] = &Vec::from_iter(env::args().skip(1))[..] {
        return construct(contender, file.as_ref());
    }
    compare("large", &shapes::large(), 3)?;
    compare("small", &shapes::small(), 15)
}
