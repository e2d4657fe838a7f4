//! A training loop whose loading takes as long as its compute, with and without `prefetch_to`.
//!
//! The limit is 2x. Each half uses one core at most, so decoding needs two idle cores to reach it.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use typetorch::prelude::*;

const BATCHES: usize = 100;
const ROUNDS: usize = 5;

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

fn time(mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed())
}

fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e3
}

fn compare(name: &str, load: fn(usize) -> Samples<Cpu>, device: AnyDevice) -> Result<()> {
    let weight = Tensor::randn(device);

    let typical = |work: &dyn Fn() -> Result<()>| -> Result<f64> {
        Ok(median((0..51).map(|_| time(work)).collect::<Result<_>>()?))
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
        Ok(())
    };
    let (mut plain, mut ahead) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let source = || (0..BATCHES).map(load);
        plain.push(time(|| consume(&mut source().map(|batch| batch.to_device(device))))?);
        ahead.push(time(|| consume(&mut source().prefetch_to(device)))?);
    }
    let (plain, ahead) = (median(plain), median(ahead));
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
