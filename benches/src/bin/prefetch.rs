//! A training loop whose loading takes as long as its compute, with and without `prefetch_to`.
//!
//! The limit is 2x. Each half uses one core at most, so decoding needs two idle cores to reach it.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use typetorch::prelude::*;
use typetorch_benches::timing::{race, timed};

const BATCHES: usize = 100;

type Samples<D> = Tensor<S2<256, 1024>, f32, D>;

/// A loader that waits, as for a disk or a network.
fn fetch(_: usize) -> Samples<Cpu> {
    thread::sleep(Duration::from_millis(5));
    Tensor::ones(Cpu)
}

/// A loader that computes, as in decoding and augmenting.
fn decode(_: usize) -> Samples<Cpu> {
    (0..4).fold(Tensor::zeros(Cpu), |batch: Samples<Cpu>, _| batch + &Samples::randn(Cpu))
}

/// Takes about `layers` equal steps, and waits for the device.
fn compute(batch: &Samples<AnyDevice>, weight: &Tensor<S2<1024, 16>, f32>, layers: usize) {
    for _ in 0..layers {
        std::hint::black_box(batch.matmul(weight).sum().item());
    }
}

fn compare(name: &str, load: fn(usize) -> Samples<Cpu>, device: AnyDevice) -> Result<()> {
    let weight = Tensor::randn(device);

    let typical = |work: &dyn Fn() -> Result<()>| -> Result<f64> {
        Ok(race(10, [&mut || timed(work)])?[0].median)
    };
    let sample = load(0).to_device(device)?;
    let loading = typical(&|| Ok(load(0).to_device(device).map(drop)?))?;
    let computing = |layers| {
        typical(&|| {
            compute(&sample, &weight, layers);
            Ok(())
        })
    };
    let layers = (loading / computing(32)? * 32.0).round() as usize;
    println!(
        "{name}, a batch on {device}: {loading:.2} ms to load, {:.2} ms to use",
        computing(layers)?
    );

    let consume = |batches: &mut dyn Iterator<Item = typetorch::Result<Samples<AnyDevice>>>| {
        for batch in batches {
            compute(&batch?, &weight, layers);
        }
        anyhow::Ok(())
    };
    let source = || (0..BATCHES).map(load);
    let [plain, ahead] = race(
        1,
        [
            &mut || timed(|| consume(&mut source().map(|batch| batch.to_device(device)))),
            &mut || timed(|| consume(&mut source().prefetch_to(device))),
        ],
    )?
    .map(|times| times.median);
    println!(
        "  {BATCHES} batches: plain loop {plain:.0} ms, prefetch_to {ahead:.0} ms, {:.2}x",
        plain / ahead
    );
    Ok(())
}

fn main() -> Result<()> {
    tch::set_num_threads(1);
    let device = if tch::Cuda::is_available() { AnyDevice::Cuda(0) } else { AnyDevice::Cpu(1) };
    compare("fetching", fetch, device)?;
    compare("decoding", decode, device)
}
