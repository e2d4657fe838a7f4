//! A cast reaches every kind of float, and makes no finite value infinite.

use typetorch::ErrorKind;
use typetorch::nn::BatchNorm2d;
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::devices_but_mps;

#[test]
fn a_running_variance_that_f16_cannot_hold_is_an_error() {
    for device in devices_but_mps() {
        let mut norm = BatchNorm2d::<2, AnyDevice>::new(device);
        norm.running_var = Tensor::from_array([1.0, 1e5], device);
        let error = norm.to_dtype::<f16>().unwrap_err();
        assert_eq!((error.kind(), error.path()), (ErrorKind::DType, Some("running_var")));
        assert!(error.to_string().contains("1e5, which is too large for f16"), "{error}");
        assert_eq!(norm.to_dtype::<bf16>().unwrap().running_var.to_vec()[1].to_f32(), 99840.0);
    }
}

#[test]
fn an_overflow_is_found_in_any_layout_and_beside_values_that_were_not_finite() {
    for device in devices_but_mps() {
        for (side, large) in [(3, -1e39), (600, 1e39)] {
            let table = tch::Tensor::zeros([side, side], (Kind::Double, device.into()));
            table
                .get(0)
                .narrow(0, 0, 2)
                .copy_(&tch::Tensor::from_slice(&[f64::NAN, f64::NEG_INFINITY]));
            let layouts = || {
                let recorded = &table + tch::Tensor::from(0.0).set_requires_grad(true);
                let overlapping = vec![table.narrow(1, 0, side - 1), table.narrow(1, 1, side - 1)];
                let alone = [
                    table.tr(),
                    table.narrow(1, 1, side - 1),
                    recorded,
                    table.to_sparse_sparse_dim(2),
                ];
                alone.map(|tensor| vec![tensor]).into_iter().chain([overlapping])
            };
            assert!(layouts().all(|tensors| tensors.to_dtype::<f32>().is_ok()));
            drop(table.get(-1).get(-1).fill_(large));
            for tensors in layouts() {
                assert_eq!(tensors.to_dtype::<f32>().unwrap_err().kind(), ErrorKind::DType);
            }
        }
    }
}

#[test]
fn complex_and_eight_bit_floats_are_cast_too() {
    for device in devices_but_mps() {
        let values = tch::Tensor::from_slice(&[1.5, -2.0]).to(device.into());
        let complex = tch::Tensor::complex(&values, &values).set_requires_grad(true);
        let model = (complex, values.to_kind(Kind::Float8e4m3fn));
        let (complex, eight) = model.to_dtype::<f32>().unwrap();
        assert_eq!((complex.kind(), eight.kind()), (Kind::ComplexFloat, Kind::Float));
        assert!(complex.requires_grad() && complex.imag().equal(&eight));
        assert_eq!(Vec::<f32>::try_from(eight).unwrap(), [1.5, -2.0]);
        assert_eq!(model.to_dtype::<bf16>().unwrap_err().path(), Some("0"));
    }
}
