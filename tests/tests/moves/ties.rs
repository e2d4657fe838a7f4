//! Ties and overlapping views survive.

use typetorch::ErrorKind;
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::{devices, devices_but_mps};

use crate::models::{Vector, is_one_parameter, names, nudge, raw, values, vector};

/// The size of a tensor's whole storage, in elements: the longest vector that fits on it.
pub fn storage_len(tensor: &tch::Tensor) -> usize {
    let (tensor, mut low, mut high) = (tensor.detach(), 0, 1 << 32);
    while low + 1 < high {
        let middle = (low + high) / 2;
        if tensor.f_as_strided([middle], [1], 0).is_ok() { low = middle } else { high = middle }
    }
    low as usize
}

#[test]
fn one_parameter_held_twice_is_still_one_and_travels_once() {
    let weight = vector(Cpu);
    let pair = (weight.tied(), vec![Some(weight)]);
    assert_eq!((names(&pair), pair.parameter_count()), (vec!["0".into()], 3));
    for device in devices() {
        let moved = pair.to_device(device).unwrap().to_dtype::<f64>().unwrap();
        let (a, b) = (moved.0.as_tch(), moved.1[0].as_ref().unwrap().as_tch());
        assert!(is_one_parameter(a, b) && a.data_ptr() == b.data_ptr());
        assert!(!is_one_parameter(a, pair.0.as_tch()));
    }
}

#[test]
fn a_decoder_with_the_transposed_weight_still_sees_the_encoders_updates() {
    #[derive(ToDevice, Parameters)]
    struct Autoencoder<D: Device, T: Float> {
        encoder: Parameter<S2<2, 3>, T, D>,
        decoder: Parameter<S2<3, 2>, T, D>,
    }
    let encoder = Parameter::new(Tensor::randn(Cpu));
    let decoder = Parameter::new(Tensor::from_tch(encoder.as_tch().tr()).unwrap());
    let model: Autoencoder<Cpu, f32> = Autoencoder { encoder, decoder };
    for device in devices_but_mps() {
        let moved = model.to_device(device).unwrap().to_dtype::<f64>().unwrap();
        assert_eq!(values(moved.decoder.as_tch()), values(model.decoder.as_tch()));
        nudge(moved.encoder.as_tch(), 1.0);
        assert_eq!(values(moved.decoder.as_tch()), values(&moved.encoder.as_tch().tr()));
        assert!(moved.decoder.as_tch().is_leaf() && moved.decoder.requires_grad());
    }
}

#[test]
fn small_slices_of_a_large_tensor_move_about_their_own_bytes() {
    let data = raw(&[1000, 500]);
    let cube = data.view([10, 100, 500]);
    let cases = [
        vec![data.narrow(0, 400, 2)],
        vec![data.narrow(1, 7, 2)],
        vec![data.get(0), data.get(999)],
        vec![data.select(1, 0), data.select(1, 499)],
        vec![data.narrow(0, 400, 2), data.narrow(0, 401, 2)],
        vec![data.narrow(1, 7, 2), data.narrow(1, 8, 2).tr()],
        vec![cube.narrow(1, 3, 2).narrow(2, 5, 2), cube.narrow(1, 4, 2).narrow(2, 6, 2)],
        vec![data.select(1, 3).expand([700, 1000], false).narrow(0, 0, 2)],
    ];
    for (case, slices) in cases.iter().enumerate() {
        let own: usize = slices.iter().map(tch::Tensor::numel).sum();
        for device in devices() {
            for (moved, slice) in slices.to_device(device).unwrap().iter().zip(slices) {
                assert_eq!(values(moved), values(slice));
                assert!(
                    storage_len(moved) <= 2 * own,
                    "case {case}: {} for {own}",
                    storage_len(moved)
                );
            }
        }
    }
}

#[test]
fn an_expanded_tensor_stays_small() {
    let (moved,) = (raw(&[3]).expand([1 << 30, 3], false),).to_device(CpuN::<1>).unwrap();
    assert_eq!((moved.size(), storage_len(&moved)), (vec![1 << 30, 3], 3));
}

#[test]
fn empty_tensors_are_not_mistaken_for_each_other() {
    let empty = || Parameter::<S1<0>, f32, Cpu>::new(Tensor::zeros(Cpu));
    let moved = (empty(), empty()).to_device(CpuN::<1>).unwrap();
    assert_eq!(names(&moved), ["0", "1"]);
}

#[test]
fn memory_formats_survive() {
    let image = raw(&[2, 5, 5, 3]).permute([0, 3, 1, 2]);
    for device in devices() {
        assert_eq!((image.shallow_clone(),).to_device(device).unwrap().0.stride(), image.stride());
    }
}

#[test]
fn a_parameter_gets_the_gradients_of_its_values_on_other_devices() {
    for device in devices() {
        let weight = Parameter::new(Tensor::from_array([1.0_f32, 2.0], Cpu));
        weight.sum().backward();
        let value = weight.value_on(device).unwrap();
        assert_eq!(value.device(), device);
        assert_eq!(value.as_tch().data_ptr() == weight.as_tch().data_ptr(), device == Cpu.to_any());
        value.square().sum().backward();
        assert_eq!(weight.grad().unwrap().to_array(), [3.0, 5.0]);
    }
}

#[test]
fn splitting_a_tie_is_an_error_that_names_both_paths() {
    #[derive(Debug, ToDevice)]
    struct Split<D: Device, T: Float> {
        embedding: Vector<D, T>,
        head: Vector<Cpu, f32>,
    }
    let weight = vector(Cpu);
    let overlapping = Parameter::new(Tensor::from_tch(weight.as_tch().view(-1)).unwrap());
    for head in [weight.tied(), overlapping] {
        let model = Split { embedding: weight.tied(), head };
        for error in [model.to_device(CpuN::<1>).unwrap_err(), model.to_dtype::<f16>().unwrap_err()]
        {
            assert_eq!(error.kind(), ErrorKind::Tie);
            assert!(
                error.to_string().starts_with("`embedding` and `head` share their elements"),
                "{error}"
            );
        }
    }

    // Columns of one matrix share no element, so they may part.
    let matrix = raw(&[3, 2]);
    let column = |index| Parameter::new(Tensor::from_tch(matrix.select(1, index)).unwrap());
    assert!(
        Split::<Cpu, f32> { embedding: column(0), head: column(1) }.to_device(CpuN::<1>).is_ok()
    );
}

#[test]
fn views_in_two_dtypes_move_together_and_refuse_a_cast() {
    let floats = raw(&[9]).narrow(0, 1, 8);
    let views = (floats.view_dtype(Kind::Uint8).narrow(0, 3, 5), floats);
    for device in devices() {
        let moved = views.to_device(device).unwrap();
        assert_eq!(values(&moved.1), values(&views.1));
        let _ = moved.1.shallow_clone().zero_();
        assert_eq!(values(&moved.0), [0.0; 5]);
    }
    assert_eq!(views.to_dtype::<f16>().unwrap_err().kind(), ErrorKind::Tie);
}

#[test]
fn a_view_passes_a_gradient_after_a_move_only_if_it_did_before() {
    for device in devices() {
        let weight = Parameter::new(Tensor::<S2<2, 3>, f32, _>::ones(Cpu));
        let model = (no_grad(|| weight.t()), weight.t(), weight);
        let (cut_off, linked, weight) = model.to_device(device).unwrap();
        (cut_off.sum() * 10 + linked.sum()).backward();
        assert_eq!(weight.grad().unwrap().to_vec(), [1.0; 6]);
    }
}
