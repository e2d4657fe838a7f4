//! The layers give PyTorch's numbers under PyTorch's names.

use typetorch::nn::{BatchNorm2d, Conv2d, Conv2dConfig, Dropout, Linear, LinearOf};
use typetorch::prelude::*;
use typetorch_tests::devices;

use crate::models::{Images, Text, Vision};
use crate::reference::{alone, assert_close, assert_parameters, file, input, tensors};

#[test]
fn a_seed_gives_pytorchs_initial_weights() {
    alone(|| {
        manual_seed(7);
        assert_parameters(&Vision::<Cpu>::new(Cpu), "vision", 1e-7);
        manual_seed(7);
        assert_parameters(&Text::<Cpu>::new(Cpu), "text", 1e-7);
    });
}

fn check_vision<D: Device, T: Float>(device: D) {
    let expected = tensors("vision-run");
    let check = |found: &tch::Tensor, key: &str| assert_close(found, &expected[key], 1e-4, key);
    let [first, second]: [Images<Batch, T, D>; 2] =
        ["first", "second"].map(|key| input("vision-run", key, device));
    let mut vision = Vision::<D, T>::new(device);
    vision.load(file("vision")).unwrap();

    let outputs = [vision.forward(&first), vision.forward(&second)];
    (outputs[0].square().mean() + outputs[1].square().mean()).backward();
    check(outputs[1].as_tch(), "trained");
    for (path, parameter) in vision.named_parameters() {
        check(parameter.grad().unwrap().as_tch(), &format!("grad.{path}"));
    }

    vision.eval();
    check(vision.forward(&first).as_tch(), "evaluated");
    check(vision.norm.running_mean.as_tch(), "norm.running_mean");
    check(vision.norm.running_var.as_tch(), "norm.running_var");
    check(vision.norm.num_batches_tracked.as_tch(), "norm.num_batches_tracked");
}

#[test]
fn two_forwards_and_one_backward_with_running_statistics_match_pytorch() {
    check_vision::<_, f32>(CpuN::<1>);
    devices().into_iter().for_each(check_vision::<AnyDevice, AnyDType>);
}

#[test]
fn rms_norm_and_a_learned_attention_bias_match_pytorch() {
    const FILE: &str = "norm-and-bias";
    let expected = tensors(FILE);
    let check = |found: &tch::Tensor, key: &str| assert_close(found, &expected[key], 1e-4, key);
    for device in devices() {
        let x: Tensor<S4<2, 2, 3, 4>, f32> = input(FILE, "x", device);
        let bias: Parameter<S3<2, 3, 3>, f32> = Parameter::new(input(FILE, "bias", device));
        let weight: Parameter<S1<4>, f32> = Parameter::new(input(FILE, "weight", device));
        let output = x.rms_norm(&weight, 0.5).biased_attention(&x, &x, &bias);
        output.square().sum().backward();
        check(output.as_tch(), "output");
        check(weight.grad().unwrap().as_tch(), "grad.0");
        check(bias.grad().unwrap().as_tch(), "grad.1");

        // Their squares are past the largest `f16`.
        let halves = (x.cast::<f16>() * 1000).rms_norm(&weight.ones_like().cast::<f16>(), 1e-6);
        assert_close(halves.as_tch(), &expected["halves"], 2e-3, "halves");
    }
}

fn images() -> Tensor<S4<2, 3, 4, 4>, f32, Cpu> {
    Tensor::randn(Cpu)
}

#[test]
fn overwriting_running_statistics_does_not_spoil_a_training_pass() {
    let norm: BatchNorm2d<3, Cpu> = BatchNorm2d::new(Cpu);
    let loss = norm.forward(&images()).sum();
    drop(norm.running_mean.as_tch().shallow_clone().zero_());
    loss.backward();
    assert_eq!(norm.bias.grad().unwrap().to_vec(), [32.0; 3]);
}

#[test]
fn an_evaluation_whose_statistics_have_changed_refuses_a_backward_pass() {
    let mut norm: BatchNorm2d<3, Cpu> = BatchNorm2d::new(Cpu);
    norm.eval();
    let loss = norm.forward(&images()).sum();
    norm.train();
    drop(norm.forward(&images()));
    assert!(loss.try_backward().unwrap_err().to_string().contains("modified by an inplace"));
}

#[test]
#[should_panic(expected = "more than one value for each channel")]
fn batch_norm_refuses_to_train_on_one_value() {
    let norm: BatchNorm2d<3, Cpu> = BatchNorm2d::new(Cpu);
    drop(norm.forward(&Tensor::<S4<1, 3, 1, 1>, _, _>::ones(Cpu)));
}

#[test]
fn dropout_follows_the_models_mode() {
    let mut model = vec![Dropout::new(0.75)];
    let ones: Tensor<S1<4000>, f32, Cpu> = Tensor::ones(Cpu);
    let dropped = model[0].forward(&ones).to_vec();
    assert!(dropped.iter().all(|x| [0.0, 4.0].contains(x)));
    assert!((700..1300).contains(&dropped.iter().filter(|&&x| x != 0.0).count()));
    model.eval();
    assert!(model[0].forward(&ones).equal(&ones));
}

#[test]
fn sizes_may_be_known_only_at_run_time() {
    let linear: LinearOf<Dyn, Const<2>, Cpu> = LinearOf::new_sized(5, 2, Cpu);
    let x: Tensor<(Batch, Dyn), f32, Cpu> = Tensor::zeros_sized([3, 5], Cpu);
    assert_eq!(linear.forward(&x).to_vec(), linear.bias.unwrap().to_vec().repeat(3));
    assert_eq!(Linear::<0, 2, Cpu>::new(Cpu).bias.unwrap().to_vec(), [0.0; 2]);
}

#[test]
#[should_panic(expected = "tensors are on different devices: `cpu:1` and `cpu`")]
fn a_dynamic_input_on_another_device_is_refused() {
    let vision = Vision::<AnyDevice>::new(AnyDevice::Cpu(0));
    drop(vision.forward(&Images::<Batch, _, _>::zeros_sized([2, 3, 8, 8], AnyDevice::Cpu(1))));
}

#[test]
#[should_panic(expected = "2 groups do not divide both 3 input and 4 output channels")]
fn groups_must_divide_the_channels() {
    drop(Conv2d::<3, 4, Cpu>::new(Conv2dConfig::kernel(1).groups(2), Cpu));
}
