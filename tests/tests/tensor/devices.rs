//! Operations on every device present.

use typetorch::prelude::*;
use typetorch_tests::{devices, devices_but_mps};

use crate::reference::{HERE, agrees, sample};

#[test]
fn every_dtype_is_made_and_read_on_every_device() {
    macro_rules! check {
        ($device:ident $dtype:ident) => {
            let array = sample::<S2<2, 3>, $dtype>(0).to_array();
            let x = Tensor::from_array(array, $device);
            assert_eq!((x.t().t().to_array(), x.device()), (array, $device));
            assert_eq!(x.to_string(), Tensor::from_array(array, Cpu).to_string());
            let ones = Tensor::<S2<2, 3>, $dtype, _>::full(1, $device);
            assert!(ones.equal(&x.ones_like()) && (&x * ones).equal(&x));
        };
    }
    for device in devices_but_mps() {
        for_dtypes!(DType, check!(device));
    }
}

#[test]
fn results_stay_on_their_device_and_agree() -> typetorch::Result<()> {
    for device in devices() {
        let x = sample::<S3<2, 3, 4>, f32>(0).to_device(device)?;
        let keys = sample::<S3<2, 5, 4>, f32>(1).to_device(device)?;
        let values = sample::<S3<2, 5, 2>, f32>(2).to_device(device)?;
        let ids = Tensor::from_array([[2_i64, 0, 1]; 2], device);
        let results = [
            ("causal_attention after a cache", x.causal_attention(&keys, &values).erase()),
            ("cross_entropy", x.try_cross_entropy(&ids)?.erase()),
            ("cat", x.cat(&keys, At::<1>).erase()),
            ("leaky_relu", x.leaky_relu(0.2).erase()),
            ("arange", Tensor::<S1<5>, f16, _>::arange_over(-2..3, device).erase()),
        ];
        for (case, result) in results {
            let found: Tensor =
                Tensor::from_tch_on(result.as_tch().shallow_clone(), result.device())?;
            assert_eq!(found.device(), device);
            agrees(case, &found.to_device(HERE)?);
        }
        // A bad index is found before a kernel meets it, so the device stays usable.
        assert!(x.try_cross_entropy(&(&ids + 2)).is_err());
        assert_eq!(ids.sum().item(), 6);
    }
    Ok(())
}

#[test]
fn what_a_device_cannot_do_is_an_error_that_names_it() {
    for device in devices() {
        let x = Tensor::from_array([[1_i64, 2], [3, 4]], device);
        match x.try_matmul(&x) {
            Ok(square) => assert_eq!(square.to_array(), [[7, 10], [15, 22]]),
            Err(error) => {
                assert!(
                    !device.is_cpu() && error.to_string().ends_with(&format!("i64 on {device}"))
                );
            }
        }
    }
}

#[derive(ToDevice, Parameters)]
struct Stages<A: Device, B: Device> {
    first: Parameter<S2<2, 2>, f32, A>,
    unused: Parameter<S1<0>, f32, A>,
    second: Parameter<S1<2>, f64, B>,
}

#[test]
fn gradients_across_devices_and_dtypes_are_the_analytic_ones() -> typetorch::Result<()> {
    for device in devices_but_mps() {
        let model = Stages {
            first: Parameter::new(Tensor::from_array([[1.0, 2.0], [3.0, 4.0]], Cpu)),
            unused: Parameter::new(Tensor::zeros(Cpu)),
            second: Parameter::new(Tensor::from_array([0.5, -1.0], device)),
        };
        let x = Tensor::from_array([1.0_f32, -2.0], Cpu);
        let hidden = x.matmul(&model.first) + model.unused.sum();
        (hidden.to_device(device)? * &model.second).sum().square().backward();

        // The hidden layer is h = [-5, -6] and the output y = 3.5. The loss is y * y, so the
        // gradients are 2 y h for the second layer and 2 y x[i] second[j] for the first.
        assert_eq!(model.second.grad().unwrap().to_array(), [-35.0, -42.0]);
        assert_eq!(model.first.grad().unwrap().to_array(), [[3.5, -7.0], [-7.0, 14.0]]);
        assert_eq!(model.unused.grad().unwrap().shape(), [0]);
    }
    Ok(())
}
