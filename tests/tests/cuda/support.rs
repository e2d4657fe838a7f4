//! Running a test with the cards to itself, and comparing tensors without typetorch.

use std::sync::{Mutex, PoisonError};

use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::process::alone_with;
use typetorch_tests::simulator::Simulator;
use typetorch_tests::{cards, skip};

pub const HOST: AnyDevice = AnyDevice::Cpu(0);
pub const MIB: i64 = 1 << 20;

/// Runs `body` on the first `N` cards, in a new process, while no other such test runs.
pub fn on_cards<const N: usize>(body: impl FnOnce([AnyDevice; N]) -> anyhow::Result<()>) {
    on_cards_with(&[], body);
}

pub fn on_cards_with<const N: usize>(
    variables: &[(&str, &str)],
    body: impl FnOnce([AnyDevice; N]) -> anyhow::Result<()>,
) {
    static TURN: Mutex<()> = Mutex::new(());
    let Some(&cards) = cards().first_chunk() else {
        return skip_this(&format!("it needs {N} cards"));
    };
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let variables = [variables, &[("SIM_CUDA_BYTES", "0x20000000")]].concat();
    alone_with(&variables, || body(cards).unwrap());
}

/// As [`on_cards`], for a test that only simulated ones can run.
pub fn simulated<const N: usize>(
    body: impl FnOnce(Simulator, [AnyDevice; N]) -> anyhow::Result<()>,
) {
    simulated_with(&[], body);
}

pub fn simulated_with<const N: usize>(
    variables: &[(&str, &str)],
    body: impl FnOnce(Simulator, [AnyDevice; N]) -> anyhow::Result<()>,
) {
    match Simulator::find() {
        Some(simulator) => on_cards_with(variables, |cards| body(simulator, cards)),
        None => skip_this("it needs the simulated cards"),
    }
}

pub fn skip_this(why: &str) {
    skip(&format!("{}: {why}", std::thread::current().name().unwrap()));
}

pub fn random(sizes: &[i64], kind: Kind) -> tch::Tensor {
    tch::Tensor::randn(sizes, tch::kind::FLOAT_CPU).to_kind(kind)
}

/// Copies by plain tch.
pub fn put(tensors: &[tch::Tensor], device: AnyDevice, kind: Kind) -> Vec<tch::Tensor> {
    tensors.iter().map(|tensor| tensor.to_device_(device.into(), kind, false, true)).collect()
}

pub fn zeros_like(tensors: &[tch::Tensor], device: AnyDevice, kind: Kind) -> Vec<tch::Tensor> {
    put(&Vec::from_iter(tensors.iter().map(tch::Tensor::zeros_like)), device, kind)
}

/// Asserts that `found` are on `device`, with the dtypes and values of the host tensors `expected`.
#[track_caller]
pub fn assert_same(found: &[tch::Tensor], device: AnyDevice, expected: &[tch::Tensor]) {
    assert_eq!(found.len(), expected.len());
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert_eq!((found.device(), found.kind()), (device.into(), expected.kind()), "{index}");
        assert!(found.to(tch::Device::Cpu).equal(expected), "tensor {index} differs on {device}");
    }
}

/// The tensors of a saved list, by tch's own reader.
pub fn read(path: &std::path::Path) -> Vec<tch::Tensor> {
    let mut named = tch::Tensor::read_safetensors(path).unwrap();
    named.sort_by_key(|(key, _)| key.parse::<usize>().unwrap());
    named.into_iter().map(|(_, tensor)| tensor).collect()
}

/// A move and a cast in one: raw tensors follow their struct's parameters.
#[derive(ToDevice)]
pub struct Typed<D: Device, T: Float> {
    pub tensors: Vec<tch::Tensor>,
    place: std::marker::PhantomData<(D, T)>,
}

pub fn convert<A: Device, S: Float, B: Device, T: Float>(
    tensors: &[tch::Tensor],
) -> typetorch::Result<Vec<tch::Tensor>> {
    let tensors = tensors.iter().map(tch::Tensor::shallow_clone).collect();
    let source = Typed::<A, S> { tensors, place: std::marker::PhantomData };
    Ok(source.convert::<Typed<B, T>>()?.tensors)
}
