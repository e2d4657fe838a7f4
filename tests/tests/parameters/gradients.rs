//! Clearing and clipping.

use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::devices_but_mps;

use crate::model::{net, paths, raw, values};

/// A parameter whose gradient is `gradient`.
fn with_gradient(gradient: &[f32], kind: Kind, device: AnyDevice) -> Parameter {
    let gradient = raw(gradient, false).to_kind(kind).to_device(device.into());
    let parameter = Parameter::new(Tensor::from_tch_on(gradient.zeros_like(), device).unwrap());
    (parameter.as_tch() * gradient).sum(None).backward();
    parameter
}

fn gradients(model: &impl Parameters) -> Vec<f64> {
    let gradients = model.flatten_parameters().into_iter().filter_map(|parameter| parameter.grad());
    gradients.flat_map(|gradient| values(gradient.as_tch())).collect()
}

#[test]
fn clearing_removes_the_gradients() {
    let mut model = net(2);
    model.backward();
    assert_eq!(paths(&model, |p| p.grad().is_some()).len(), 5);
    model.clear_gradients();
    assert!(gradients(&model).is_empty());
}

#[test]
fn clipping_spans_devices_and_dtypes_and_counts_a_tie_once() {
    for device in devices_but_mps() {
        let first = with_gradient(&[3.0, -4.0], Kind::Double, Cpu.into());
        let unused = raw(&[1.0], true);
        let mut model = (first.tied(), first, with_gradient(&[12.0], Kind::Float, device), unused);
        assert_eq!(model.clip_gradient_norm(20.0).unwrap(), 13.0);
        assert_eq!(gradients(&model), [3.0, -4.0, 12.0]);
        assert_eq!(model.clip_gradient_norm(1.3).unwrap(), 13.0);
        let clipped = gradients(&model);
        assert!(
            clipped.iter().zip([0.3, -0.4, 1.2]).all(|(a, b)| (a - b).abs() < 1e-6),
            "{clipped:?}"
        );
    }
}

#[test]
fn the_norm_of_half_precision_gradients_does_not_overflow() {
    let mut model = with_gradient(&[60_000.0; 4], Kind::Half, Cpu.into());
    assert_eq!(model.clip_gradient_norm(1.0).unwrap(), 120_000.0);
    assert!(
        gradients(&model).iter().all(|value| (value - 0.5).abs() < 1e-3),
        "{:?}",
        gradients(&model)
    );
}

#[test]
fn a_sparse_gradient_is_clipped_by_its_summed_rows() {
    let mut table = tch::Tensor::zeros([3, 1], tch::kind::FLOAT_CPU).set_requires_grad(true);
    let rows = tch::Tensor::from_slice(&[1_i64, 1]);
    tch::Tensor::embedding(&table, &rows, -1, false, true).sum(None).backward();
    assert_eq!(table.clip_gradient_norm(1.0).unwrap(), 2.0);
    assert!((values(&table.grad())[1] - 1.0).abs() < 1e-5);
}

#[test]
fn clipping_names_a_gradient_that_is_not_finite_and_changes_nothing() {
    for bad in [f32::NAN, f32::INFINITY] {
        let mut model = [5.0, bad].map(|value| with_gradient(&[value], Kind::Float, Cpu.into()));
        assert_eq!(model.clip_gradient_norm(1.0).unwrap_err().path(), Some("1"));
        assert_eq!(gradients(&model)[0], 5.0);
    }
}

#[test]
fn clipping_refuses_a_senseless_limit_and_a_model_without_gradients() {
    let mut model = net(1);
    assert!(model.clip_gradient_norm(1.0).unwrap_err().to_string().contains("`backward`"));
    model.backward();
    assert!([0.0, -1.0, f64::NAN].iter().all(|&limit| model.clip_gradient_norm(limit).is_err()));
    assert!(model.clip_gradient_norm(f64::INFINITY).unwrap() > 0.0);
}
