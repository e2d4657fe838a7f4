//! A moved model trains.

use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::{devices, devices_but_mps};

use crate::models::{Head, nudge, raw, values, vector};

#[test]
fn after_a_move_trainable_parameters_learn_and_frozen_ones_stay_frozen() {
    let head = Head::new(Cpu);
    let _ = head.bias.as_tch().set_requires_grad(false);
    for device in devices() {
        for moved in [head.to_device(device).unwrap(), no_grad(|| head.to_device(device)).unwrap()]
        {
            moved.backward();
            assert!(moved.weight.as_tch().is_leaf());
            assert_eq!(moved.weight.grad().unwrap().to_vec(), [4.0; 6]);
            assert!(!moved.bias.requires_grad() && moved.bias.grad().is_none());
        }
    }
    assert!(head.weight.grad().is_none());
}

#[test]
fn gradients_come_along_to_the_new_device_and_dtype() {
    let head = Head::new(Cpu);
    head.backward();
    for device in devices_but_mps() {
        let moved = head.to_device(device).unwrap().to_dtype::<f64>().unwrap();
        moved.backward();
        let gradient = moved.weight.as_tch().grad();
        assert_eq!((gradient.device(), gradient.kind()), (device.into(), Kind::Double));
        assert_eq!(values(&gradient), [8.0; 6]);
    }
    assert_eq!(head.weight.grad().unwrap().to_vec(), [4.0; 6]);
}

#[test]
fn a_model_split_over_devices_trains() {
    for device in devices() {
        let (first, second) = (vector(Cpu), vector(device));
        let hidden = (&first * 2.0).to_device(device).unwrap();
        (hidden * &second).sum().backward();
        assert_eq!(first.grad().unwrap().to_vec(), (&second * 2.0).to_vec());
        assert_eq!(second.grad().unwrap().to_vec(), (&first * 2.0).to_vec());
    }
}

#[test]
fn overlapping_activations_keep_both_their_overlap_and_their_gradient() {
    for device in devices() {
        let weight = raw(&[4, 3]).set_requires_grad(true);
        let hidden = &weight * 2.0;
        let windows = hidden.view(-1).unfold(0, 2, 1);
        let views = (hidden.tr(), hidden.get(0).expand([5, 3], false), hidden.detach(), windows);
        let loss = |views: &(tch::Tensor, tch::Tensor, _, tch::Tensor)| {
            views.0.square().sum(None) + views.1.sum(None) + views.3.sum(None)
        };
        let gradient = |loss| tch::Tensor::run_backward(&[loss], &[&weight], true, false).remove(0);
        let moved = views.to_device(device).unwrap();
        assert!(gradient(loss(&moved)).allclose(&gradient(loss(&views)), 1e-6, 1e-6, false));
        nudge(&moved.2, 1.0);
        assert_eq!(values(&moved.0), values(&moved.2.tr()));
    }
}

#[test]
fn a_stored_view_is_rebuilt_from_the_moved_parameter() {
    let plain = raw(&[2, 3]).set_requires_grad(true);
    let reshaped = raw(&[6]).view([2, 3]).set_requires_grad(true);
    for weight in [plain, reshaped] {
        let model = (weight.tr(), weight.narrow(1, 1, 0), weight);
        for device in devices() {
            let moved = no_grad(|| model.to_device(device)).unwrap();
            for step in 1..=2 {
                (moved.0.get(1).sum(None) + moved.1.sum(None)).backward();
                assert_eq!(values(&moved.2.grad()), [0, step, 0, 0, step, 0].map(f64::from));
                nudge(&moved.2, 1.0);
            }
            assert!(!model.2.grad().defined());
        }
    }
}

#[test]
fn updating_one_leaf_in_place_does_not_break_anothers_backward() {
    for device in devices() {
        let moved = [(); 8].map(|()| vector(Cpu)).to_device(device).unwrap();
        let loss = (&moved[0] * &moved[0]).sum();
        nudge(moved[1].as_tch(), 1.0);
        loss.backward();
        assert_eq!(moved[0].grad().unwrap().to_vec(), (&moved[0] * 2.0).to_vec());
    }
}
