//! Gradients and the modes that stop them.

use typetorch::prelude::*;

use crate::reference::{HERE, Here, agrees, panic_of, sample};

#[test]
fn gradients_through_mixed_dtypes_agree() {
    let (x, ids) =
        (sample::<S3<2, 3, 4>, f32>(0) / 4, Tensor::from_array([[2_i64, 0, 1]; 2], HERE));
    let weight = Parameter::new(sample::<S2<4, 4>, f32>(1));
    let bias = Parameter::new(sample::<S1<4>, f64>(2));
    let hidden = (x.matmul(&weight) + &bias).tanh();
    let mixed = hidden.causal_attention(&hidden, &hidden);
    let loss =
        mixed.gelu().cross_entropy(&ids) + hidden.mse_loss(&x.cast::<f64>()) / weight.abs().sum();
    agrees::<(), f64, Here>("loss", &loss);

    agrees("gradient of bias", &loss.gradient(&bias));
    assert!(bias.grad().is_none());
    loss.backward();
    agrees::<S2<4, 4>, f32, Here>("gradient of weight", &weight.grad().unwrap());
    agrees::<S1<4>, f64, Here>("gradient of bias", &bias.grad().unwrap());
}

#[test]
fn a_gradient_can_be_differentiated_again() {
    let x = Tensor::from_array(3.0, HERE).with_grad();
    let slope = x.pow(3).gradient(&x);
    assert_eq!((slope.item(), slope.gradient(&x).item()), (27.0, 18.0));
}

#[test]
fn gradient_descent_by_hand_finds_a_minimum() {
    let target = Tensor::from_array([3.0_f32, -1.0], HERE);
    let mut point = Parameter::new(target.zeros_like());
    let tied = point.tied();
    for _ in 0..40 {
        point.clear_gradients();
        point.mse_loss(&target).backward();
        point -= point.grad().unwrap() * 0.5;
    }
    assert!(tied.l1_loss(&target).item() < 1e-6);
    assert!(point.requires_grad());
}

#[test]
fn a_clone_has_its_own_elements_and_passes_gradients_back() {
    let mut parameter = Parameter::new(Tensor::from_array([1.0_f32], HERE));
    let copy: Tensor<S1<1>, f32, Here> = parameter.clone();
    copy.sum().backward();
    parameter += 1.0;
    assert_eq!((copy.item(), parameter.item(), parameter.grad().unwrap().item()), (1.0, 2.0, 1.0));
}

#[test]
fn detach_and_no_grad_stop_recording() {
    let mut x = Tensor::from_array(2.0, HERE).with_grad();
    assert!(!x.detach().requires_grad() && !no_grad(|| x.exp()).requires_grad());
    (x.detach() * &x).backward();
    assert_eq!(x.grad().unwrap().item(), 2.0);
    x.clear_gradients();
    assert!(x.grad().is_none());
    let error = no_grad(|| x.exp()).try_backward().unwrap_err();
    assert!(error.to_string().contains("inside `no_grad`"), "{error}");
}

#[test]
fn no_grad_ends_with_a_panic_and_nests() {
    let x = Tensor::from_array([2.0], HERE).with_grad();
    panic_of(|| no_grad(|| x.select(Last, 5)));
    assert!(x.exp().requires_grad());
    no_grad(|| {
        no_grad(|| ());
        assert!(!x.exp().requires_grad());
    });
}
