//! Where a value is: at run time, and by its type.

use std::any::type_name;

use typetorch::prelude::*;
use typetorch::{ErrorKind, OnDevice};

use crate::models::{Head, Pipe, raw};

#[test]
fn a_mixed_value_names_two_fields_while_its_parts_still_answer() {
    let pipe = Pipe { first: Head::new(Cpu), second: Head::new(CpuN::<1>) };
    let error = pipe.device().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Device);
    assert!(
        error.to_string().contains("`first.weight` is on cpu and `second.weight` is on cpu:1"),
        "{error}"
    );
    assert_eq!(pipe.second.device().unwrap(), Some(AnyDevice::Cpu(1)));
    assert_eq!(pipe.devices(), [AnyDevice::Cpu(0), AnyDevice::Cpu(1)]);
}

#[test]
fn a_value_with_no_tensor_has_no_device_and_does_not_affect_its_siblings() {
    let empty = (1.5, Vec::<Head<Cuda<0>>>::new());
    assert_eq!((empty.device().unwrap(), empty.devices()), (None, vec![]));
    assert_eq!((empty, Head::new(CpuN::<1>)).device().unwrap(), Some(AnyDevice::Cpu(1)));
}

#[test]
fn a_raw_tensor_on_the_cpu_agrees_with_any_logical_cpu() {
    assert_eq!((raw(&[1]),).device().unwrap(), Some(AnyDevice::Cpu(0)));
    assert_eq!((raw(&[1]), Head::new(CpuN::<2>), raw(&[1])).devices(), [AnyDevice::Cpu(2)]);
    assert!((raw(&[1]), Head::new(CpuN::<2>), Head::new(Cpu)).device().is_err());
}

#[test]
fn types_name_their_devices() {
    fn same<A, B>() {
        assert_eq!(type_name::<A>(), type_name::<B>());
    }
    same::<DeviceOf<Head<Cuda<1>>>, Cuda<1>>();
    same::<DeviceOf<(Vec<Head<Mps>>, f64, Pipe<Mps, Mps>)>, Mps>();
    same::<DeviceOf<tch::Tensor>, AnyDevice>();
    same::<DevicesOf<(Head<Cpu>, Head<Cuda<0>>)>, (Cpu, Cuda<0>)>();
    same::<DevicesOf<Option<Pipe<Cuda<0>, Cuda<1>>>>, (Cuda<0>, Cuda<1>)>();
}

#[test]
fn generic_code_names_moved_types() {
    fn beside<M: OnDevice<Device: Default>, X: ToDevice>(_: &M, batch: &X) -> X::On<DeviceOf<M>> {
        batch.to_device(M::Device::default()).unwrap()
    }
    let moved: Head<CpuN<3>> = beside(&Head::new(CpuN::<3>), &Head::new(Cpu));
    assert_eq!(moved.devices(), [AnyDevice::Cpu(3)]);
}

#[test]
fn devices_parse_as_people_type_them() {
    for (text, device) in [
        ("cpu", AnyDevice::Cpu(0)),
        ("cpu:1", AnyDevice::Cpu(1)),
        ("cuda:0", AnyDevice::Cuda(0)),
        ("mps", AnyDevice::Mps),
    ] {
        assert_eq!(device.to_string(), text);
        assert_eq!(format!(" {} ", text.to_uppercase().replace(':', " : ")).parse(), Ok(device));
    }
    for text in ["", "gpu", "cuda:", "cuda:-1", "cuda:256", "cpu:128", "mps:1", "cuda:0:0"] {
        assert_eq!(text.parse::<AnyDevice>().unwrap_err().kind(), ErrorKind::Unavailable, "{text}");
    }
}
