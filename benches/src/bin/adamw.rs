//! One AdamW step on the CPU, against tch's optimizer and PyTorch's fused one.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result};
use typetorch::optim::AdamW;
use typetorch::prelude::*;
use typetorch::tch::nn::{self, OptimizerConfig, VarStore};
use typetorch_benches::shapes;

/// How often the contenders take turns.
const ROUNDS: usize = 5;
/// Timed steps in a turn.
const STEPS: usize = 5;

/// Takes a step, and returns its milliseconds.
type Contender = Box<dyn FnMut() -> Result<f64>>;

fn timed(mut step: impl FnMut() -> Result<()> + 'static) -> Contender {
    Box::new(move || {
        let start = Instant::now();
        step()?;
        Ok(start.elapsed().as_secs_f64() * 1e3)
    })
}

fn give_gradient(parameter: &tch::Tensor) {
    (parameter * parameter.randn_like()).sum(None).backward();
}

fn typetorch(shapes: &[Vec<i64>]) -> Result<Contender> {
    let random = |shape| Tensor::from_tch(tch::Tensor::randn(shape, tch::kind::FLOAT_CPU));
    let model = shapes.iter().map(|shape| Ok(Parameter::new(random(shape)?)));
    let mut model: Vec<Parameter<AnyShape, f32, Cpu>> = model.collect::<Result<_>>()?;
    model.iter().for_each(|parameter| give_gradient(parameter.as_tch()));
    let mut optimizer = AdamW::new(&model, 1e-3)?;
    Ok(timed(move || Ok(optimizer.step(&mut model)?)))
}

fn plain_tch(shapes: &[Vec<i64>]) -> Result<Contender> {
    let store = VarStore::new(tch::Device::Cpu);
    for (index, shape) in shapes.iter().enumerate() {
        give_gradient(&store.root().randn_standard(&index.to_string(), shape));
    }
    let mut optimizer = nn::AdamW::default().build(&store, 1e-3)?;
    Ok(timed(move || {
        optimizer.step();
        Ok(())
    }))
}

/// The peer ends when its input is closed.
fn pytorch(shapes: &[Vec<i64>], peer: &mut std::process::Child) -> Result<Contender> {
    let mut input = peer.stdin.take().context("the peer has no input")?;
    let mut output = BufReader::new(peer.stdout.take().context("the peer has no output")?).lines();
    writeln!(input, "{shapes:?}")?;
    Ok(Box::new(move || {
        writeln!(input)?;
        Ok(output.next().context("the peer has ended")??.parse()?)
    }))
}

fn compare(name: &str, shapes: &[Vec<i64>]) -> Result<()> {
    let mut peer = Command::new(env::var_os("TYPETORCH_PYTHON").context("run `make bench`")?)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/peers/adamw.py"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut contenders = [typetorch(shapes)?, plain_tch(shapes)?, pytorch(shapes, &mut peer)?];
    let mut times = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        for (step, times) in contenders.iter_mut().zip(&mut times) {
            // The last contender's threads spin for a while, and the first step warms the caches.
            thread::sleep(Duration::from_millis(100));
            step()?;
            for _ in 0..STEPS {
                times.push(step()?);
            }
        }
    }
    drop(contenders);
    peer.wait()?;
    let [ours, tch, torch] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    });
    println!(
        "{name:<6} {ours:>10.2} {tch:>8.2} {torch:>14.2} {:>7.1}x {:>10.2}x",
        tch / ours,
        torch / ours
    );
    Ok(())
}

fn main() -> Result<()> {
    println!("AdamW step, median ms");
    println!("model   typetorch      tch  PyTorch fused   vs tch  vs PyTorch");
    compare("large", &shapes::large())?;
    compare("small", &shapes::small())
}
