//! Casts, conversions, partial moves, and the way between typed and run-time devices.

use typetorch::ErrorKind;
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::devices_but_mps;

use crate::models::{Head, Pipe, Vector, raw, values, vector};

#[derive(ToDevice)]
struct Mixed<D: Device, T: Float> {
    generic: Vector<D, T>,
    pinned: Vector<Cpu, f32>,
    dynamic: Tensor,
    count: Tensor,
}

fn mixed() -> Mixed<Cpu, f32> {
    let count = Tensor::<(), i64, Cpu>::ones(Cpu).erase();
    Mixed {
        generic: vector(Cpu),
        pinned: vector(Cpu),
        dynamic: Tensor::from_tch(raw(&[2])).unwrap(),
        count,
    }
}

impl<D: Device, T: Float> Mixed<D, T> {
    fn places(&self) -> [(AnyDevice, Kind); 4] {
        [self.generic.erase(), self.pinned.erase(), self.dynamic.erase(), self.count.erase()]
            .map(|tensor| (tensor.device(), tensor.as_tch().kind()))
    }
}

#[test]
fn pinned_leaves_stay_and_integers_are_not_cast() {
    let (zero, one) = (AnyDevice::Cpu(0), AnyDevice::Cpu(1));
    let expected =
        [(one, Kind::BFloat16), (zero, Kind::Float), (one, Kind::BFloat16), (one, Kind::Int64)];
    assert_eq!(
        mixed().to_device(CpuN::<1>).unwrap().to_dtype::<bf16>().unwrap().places(),
        expected
    );
    assert_eq!(mixed().convert::<Mixed<CpuN<1>, bf16>>().unwrap().places(), expected);
}

#[test]
fn a_conversion_that_keeps_the_device_leaves_dynamic_leaves_where_they_are() {
    let mut model = mixed();
    model.dynamic = model.dynamic.to_device(AnyDevice::Cpu(2)).unwrap();
    let converted: Mixed<Cpu, f64> = model.convert().unwrap();
    assert_eq!(converted.places()[2], (AnyDevice::Cpu(2), Kind::Double));
}

#[test]
fn every_float_cast_equals_libtorchs_at_every_size() {
    fn check<T: Float>(sources: &Vec<tch::Tensor>, kind: Kind) {
        for (cast, source) in sources.to_dtype::<T>().unwrap().iter().zip(sources) {
            assert!(cast.kind() == kind && cast.allclose(&source.to_kind(kind), 0.0, 0.0, true));
        }
    }
    let special =
        tch::Tensor::from_slice(&[f64::NAN, f64::INFINITY, -0.0, 1e-42, 65400.0, 1.003_906_25]);
    for device in devices_but_mps() {
        for from in [Kind::Half, Kind::BFloat16, Kind::Float, Kind::Double] {
            let sizes = [0, 1, 33, 5000, 70_001, 1_200_003].into_iter().chain([700; 120]);
            let sources = sizes.map(|size| raw(&[size])).chain([special.shallow_clone()]);
            let sources =
                sources.map(|source| source.to_kind(from).to_device(device.into())).collect();
            check::<f16>(&sources, Kind::Half);
            check::<bf16>(&sources, Kind::BFloat16);
            check::<f32>(&sources, Kind::Float);
            check::<f64>(&sources, Kind::Double);
        }
    }
}

#[test]
fn every_dtype_goes_to_every_device_and_back() {
    use Kind::*;
    let kinds = [Bool, Uint8, Int8, Int16, Int, Int64, Half, BFloat16, Float, Double, ComplexFloat];
    let mut sources: Vec<_> = kinds
        .iter()
        .flat_map(|&kind| [7, 300_001].map(|n| (raw(&[n]).abs() * 9).to_kind(kind)))
        .collect();
    sources.push(sources[20].conj());
    for there in devices_but_mps() {
        for back in devices_but_mps() {
            let returned =
                sources.to_device(there).unwrap().to_device(back).unwrap().to_device(Cpu).unwrap();
            assert!(returned.iter().zip(&sources).all(|(a, b)| a.kind() == b.kind() && a.equal(b)));
        }
    }
}

#[test]
fn replace_device_moves_only_the_part_on_the_named_device() {
    let pipe = Pipe { first: Head::new(Cpu), second: Head::new(CpuN::<1>) };
    let replaced: Pipe<CpuN<2>, CpuN<1>> = pipe.replace_device(Cpu, CpuN::<2>).unwrap();
    assert_eq!(replaced.devices(), [AnyDevice::Cpu(2), AnyDevice::Cpu(1)]);
    assert_eq!(values(replaced.first.weight.as_tch()), values(pipe.first.weight.as_tch()));

    let by_value: Pipe<AnyDevice, AnyDevice> =
        pipe.replace_device(AnyDevice::Cpu(1), CpuN::<3>).unwrap();
    assert_eq!(by_value.devices(), [AnyDevice::Cpu(0), AnyDevice::Cpu(3)]);
    let dynamic: Pipe<AnyDevice, AnyDevice> = by_value.replace_device(Cpu, CpuN::<4>).unwrap();
    assert_eq!(dynamic.devices(), [AnyDevice::Cpu(4), AnyDevice::Cpu(3)]);

    let both: Pipe<CpuN<5>, CpuN<5>> = pipe.to_device(CpuN::<5>).unwrap();
    assert_eq!(both.devices(), [AnyDevice::Cpu(5)]);
}

#[test]
fn widening_is_free_and_narrowing_is_checked() {
    let head = Head::new(CpuN::<1>);
    let address = head.weight.as_tch().data_ptr();
    let wide: Head<AnyDevice> = head.erase_device();

    let rejected = wide.narrow_device(Cpu).unwrap_err();
    assert_eq!(
        (rejected.error().kind(), rejected.error().path()),
        (ErrorKind::Device, Some("weight"))
    );
    assert!(rejected.to_string().contains("expected a tensor on cpu, found one on cpu:1"));

    let narrow: Head<CpuN<1>> = rejected.into_value().narrow_device(CpuN::<1>).unwrap();
    let leaf: Parameter<_, _, CpuN<1>> =
        narrow.weight.erase_device().narrow_device(CpuN::<1>).unwrap();
    assert_eq!(leaf.as_tch().data_ptr(), address);
}

#[test]
fn into_device_copies_only_what_is_elsewhere() {
    let pipe = Pipe { first: Head::new(Cpu), second: Head::new(CpuN::<1>) };
    let before = [pipe.first.weight.as_tch().data_ptr(), pipe.second.weight.as_tch().data_ptr()];
    let moved = pipe.into_device(CpuN::<1>).unwrap();
    assert_ne!(moved.first.weight.as_tch().data_ptr(), before[0]);
    assert_eq!(moved.second.weight.as_tch().data_ptr(), before[1]);
}

#[test]
fn a_conversion_to_another_shape_is_checked() {
    let wide: Parameter = vector(Cpu).convert().unwrap();
    assert!(wide.convert::<Vector<CpuN<1>, f64>>().is_ok());
    assert_eq!(wide.convert::<Parameter<S1<4>, f32, Cpu>>().unwrap_err().kind(), ErrorKind::Shape);
}
