//! Queries on a value, and freeing it.

use typetorch::prelude::*;
use typetorch::{Backend, Leaf, LeafRequest, Result};
use typetorch_tests::devices;

type Vector<const N: usize, D = AnyDevice> = Tensor<S1<N>, f32, D>;

#[derive(ToDevice)]
struct Settings {
    rate: f64,
    #[typetorch(skip)]
    activation: fn(f64) -> f64,
}

/// A leaf that knows its size but not its device.
#[derive(ToDevice)]
#[typetorch(leaf)]
struct Foreign;

impl Leaf for Foreign {
    fn location(&self) -> Option<AnyDevice> {
        None
    }

    fn transfer(&self, _: LeafRequest) -> Result<Self> {
        Ok(Self)
    }

    fn bytes(&self) -> usize {
        100
    }
}

#[derive(ToDevice)]
struct Split {
    near: Vector<2>,
    far: Vector<3>,
}

#[test]
fn a_value_on_two_devices_fails_the_device_query_while_its_parts_answer() -> Result<()> {
    let near = AnyDevice::Cpu(7);
    for far in devices() {
        let value = Split { near: Tensor::zeros(near), far: Tensor::zeros(far) };
        let error = value.device().unwrap_err().to_string();
        assert!(error.contains("`near`") && error.contains("`far`"), "{error}");
        assert_eq!((value.near.device(), value.far.device()), (near, far));
        assert_eq!(value.bytes_per_device()?, [(near, 8), (far, 12)].into());
        match value.backend() {
            Ok(backend) => assert_eq!((backend, far.backend()), (Some(Backend::Cpu), Backend::Cpu)),
            Err(error) => assert!(!far.is_cpu() && error.to_string().contains("`far`"), "{error}"),
        }
    }
    Ok(())
}

#[test]
fn parts_with_no_known_device_yield_to_their_siblings() -> Result<()> {
    let unknown = || (Settings { rate: 0.1, activation: f64::tanh }, Foreign);
    assert_eq!((unknown().device()?, unknown().backend()?), (None, None));
    for device in devices() {
        let value = (unknown(), Vector::<2>::zeros(device));
        assert_eq!((value.device()?, value.backend()?), (Some(device), Some(device.backend())));
        assert_eq!(value.bytes_per_device()?, [(device, 108)].into());
    }
    Ok(())
}

#[test]
fn shared_storage_counts_once_and_gradients_count_too() -> Result<()> {
    for device in devices() {
        let weight = Parameter::new(Tensor::<S2<4, 5>, f32, _>::ones(device));
        let (view, row) = (weight.as_tch().tr(), weight.as_tch().get(1));
        let value = (weight.tied(), weight, view, row, tch::Tensor::new());
        assert_eq!(value.bytes_per_device()?, [(device, 80)].into());
        value.0.as_tch().sum(None).backward();
        assert_eq!(value.bytes_per_device()?, [(device, 160)].into());
    }
    Ok(())
}

#[test]
fn a_sparse_tensor_counts_its_indices_and_values() -> Result<()> {
    let sparse = Vector::<100, _>::ones(Cpu).to_sparse();
    assert_eq!(sparse.bytes_per_device()?, [(Cpu.into(), 100 * (8 + 4))].into());
    Ok(())
}

#[test]
fn freeing_leaves_a_storage_that_another_handle_shares() -> Result<()> {
    for device in devices() {
        let model = (Parameter::new(Vector::<3>::ones(Cpu.into())), Vector::<3>::zeros(Cpu.into()));
        let model = model.to_device(device)?;
        let kept = model.0.tied();
        model.free()?;
        assert_eq!(kept.to_vec(), [1.0; 3]);
    }
    Ok(())
}

#[test]
fn freeing_hands_gpu_memory_back_to_the_driver() -> Result<()> {
    // Far more than the tests that run beside this one hold.
    const BYTES: usize = 2 << 30;
    for device in devices().into_iter().filter(|device| !device.is_cpu()) {
        let value = Tensor::<S1<BYTES>, u8, _>::zeros(device);
        let before = device.memory()?.unwrap();
        assert!(before.allocated >= BYTES as u64, "{before}");
        value.free()?;
        let after = device.memory()?.unwrap();
        assert!(after.reserved + BYTES as u64 / 2 < before.reserved, "{before}, then {after}");
    }
    Ok(())
}
