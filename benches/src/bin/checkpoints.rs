//! Loading and saving on the CPU, against tch's `VarStore` and PyTorch.

use std::cell::RefCell;
use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use typetorch::prelude::*;
use typetorch::tch::nn::VarStore;
use typetorch_benches::shapes;

/// How often the contenders take turns.
const ROUNDS: usize = 5;

/// Does the work once, and returns its milliseconds.
type Contender<'a> = &'a mut dyn FnMut() -> Result<f64>;

/// Leaves out the time to drop the result.
fn timed<T, E: Into<anyhow::Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<f64> {
    let start = Instant::now();
    let _result = work().map_err(Into::into)?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

/// The median time of each contender, which runs `runs` times in a turn.
fn race<const N: usize>(runs: usize, mut contenders: [Contender<'_>; N]) -> Result<[f64; N]> {
    let mut times = [const { Vec::new() }; N];
    for _ in 0..ROUNDS {
        for (work, times) in contenders.iter_mut().zip(&mut times) {
            // The last contender's threads spin for a while.
            thread::sleep(Duration::from_millis(100));
            for _ in 0..runs {
                times.push(work()?);
            }
        }
    }
    Ok(times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    }))
}

fn row(work: &str, ours: f64, (peer, theirs): (&str, f64), target: f64) {
    let ratio = theirs / ours;
    let verdict = if ratio >= target { "" } else { "  under the target" };
    println!("{work:<28} {ours:>9.2} {theirs:>9.2} {ratio:>6.2}x {target:>5}x  {peer}{verdict}");
}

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

    let mut peer = Command::new(env::var_os("TYPETORCH_PYTHON").context("run `make bench`")?)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/peers/checkpoints.py"))
        .arg(&source)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let output = BufReader::new(peer.stdout.take().context("the peer has no output")?).lines();
    let pipes = RefCell::new((peer.stdin.take().context("the peer has no input")?, output));
    let pytorch = |job: &str| -> Result<f64> {
        let (input, output) = &mut *pipes.borrow_mut();
        writeln!(input, "{job}")?;
        Ok(output.next().context("the peer has ended")??.parse()?)
    };
    pytorch("load")?;

    let [load, build, tch, torch] = race(
        runs,
        [
            &mut || timed(|| model.load(&source)),
            &mut || timed(|| Checkpoint::open(&source)?.build(new)),
            &mut || timed(|| store.load(&source)),
            &mut || pytorch("load"),
        ],
    )?;
    row(&format!("load, {name}"), load, ("VarStore::load", tch), target);
    row(&format!("load, {name}"), load, ("PyTorch, into existing weights", torch), 1.0);
    row(&format!("construct and load, {name}"), build, ("VarStore::load alone", tch), target);

    let save_store = || anyhow::Ok((store.save(&theirs)?, File::open(&theirs)?.sync_all()?));
    let [save, peers @ ..] = race(
        runs.div_ceil(3),
        [
            &mut || timed(|| model.save(&ours)),
            &mut || timed(save_store),
            &mut || pytorch("save_file"),
            &mut || pytorch("torch.save"),
        ],
    )?;
    for peer in ["VarStore::save", "safetensors' save_file", "torch.save"].into_iter().zip(peers) {
        row(&format!("save and sync, {name}"), save, peer, 1.0);
    }
    drop(pipes);
    peer.wait()?;
    Ok(())
}

fn main() -> Result<()> {
    println!("Checkpoints, median ms; loads are from the page cache");
    println!("{:<28} {:>9} {:>9} {:>7} {:>6}", "", "typetorch", "peer", "ratio", "target");
    compare("large", &shapes::large(), 3, 5.0)?;
    compare("small", &shapes::small(), 15, 2.0)
}
