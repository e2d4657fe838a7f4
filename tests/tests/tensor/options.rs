//! Attention and cross-entropy with options, and the layers that have no other test against PyTorch.

use typetorch::nn::{self, Attention, Conv1dConfig, CrossEntropy};
use typetorch::prelude::*;

use crate::reference::{HERE, Here, agrees, panic_of, sample};

type Floats<S> = Tensor<S, f32, Here>;

#[test]
fn attention_agrees_with_groups_a_scale_and_masks_together() {
    let q: Floats<S4<2, 4, 3, 4>> = sample(0);
    let (k, v): (Floats<S4<2, 2, 5, 4>>, Floats<S4<2, 2, 5, 2>>) = (sample(1), sample(2));
    let is_text = Tensor::from_array([[true; 5], [false, false, false, true, true]], HERE);
    let bias: Floats<S3<4, 3, 5>> = sample(3);
    let padded = || Attention::new().causal().padding(&is_text);

    agrees::<S4<2, 4, 3, 2>, _, _>(
        "attend grouped",
        &q.attend(&k, &v, Attention::new().scale(0.3)),
    );
    agrees("attend padded", &q.attend(&k, &v, padded().dropout(0.5, false)));
    agrees("attend biased", &q.attend(&k, &v, padded().bias(&bias)));
    agrees("attend one query", &q.narrow(At::<2>, 2, 1).attend(&k, &v, padded()));
    let square = k.narrow(At::<2>, 0, Const::<3>);
    agrees("attend square", &q.attend(&square, &square, Attention::new().causal()));
    assert_eq!(q.attend(&k, &v, Attention::new().dropout(1.0, true)).abs().sum().item(), 0.0);

    let three = q.narrow(At::<1>, 0, 3);
    assert!(panic_of(|| three.attend(&k, &v, Attention::new())).contains("3 heads cannot share 2"));
    assert!(panic_of(|| q.attend(&square, &square, padded())).contains("padding of shape [2, 3]"));
}

#[test]
fn cross_entropy_agrees_with_weights_smoothing_and_each_reduction() {
    let (x, weights) = (sample::<S3<2, 3, 4>, f32>(0), sample::<S1<4>, f32>(2).abs());
    let ids = Tensor::from_array([[2_i64, -100, 1], [3, 0, 1]], HERE);
    let mean = CrossEntropy::mean().weights(&weights).smoothing(0.1);
    agrees::<(), _, _>("cross_entropy weighted", &x.cross_entropy_with(&ids, mean));
    agrees::<S2<2, 3>, _, _>(
        "cross_entropy each",
        &x.cross_entropy_with(&ids, CrossEntropy::each()),
    );
    agrees(
        "cross_entropy sum",
        &x.cross_entropy_with(&ids.abs().minimum(3), CrossEntropy::sum().ignore(1)),
    );
}

#[test]
fn a_16_bit_loss_over_many_rows_does_not_overflow() {
    let logits = Tensor::<S2<100_000, 2>, f16, _>::zeros(HERE);
    let loss = logits.cross_entropy(&Tensor::<S1<100_000>, i64, _>::zeros(HERE));
    assert_eq!(loss.item(), f16::from_f32(2_f32.ln()));
}

#[test]
fn layers_agree() {
    let x: Floats<S3<2, 4, 4>> = sample(0);
    let weight = || Parameter::new(sample::<S1<4>, f32>(2));
    let rms = nn::RmsNormOf { weight: weight(), ..nn::RmsNormOf::new(HERE) };
    let group = nn::GroupNormOf { weight: weight(), ..nn::GroupNormOf::new(2, HERE) };
    let layer = nn::LayerNormOf { weight: weight(), ..nn::LayerNormOf::new(HERE) };
    agrees("RmsNorm", &rms.forward(&x));
    agrees("GroupNorm", &group.forward(&x));
    agrees("RmsNorm mixed", &rms.forward_mixed(&x.cast::<bf16>()));
    agrees("GroupNorm mixed", &group.forward_mixed(&x.cast::<f16>()));
    agrees("LayerNorm mixed", &layer.forward_mixed(&x.cast::<bf16>()));
    let batch = nn::BatchNorm2d::<4, Here>::new(HERE);
    agrees("BatchNorm2d mixed", &batch.forward_mixed(&x.cast::<bf16>().unsqueeze(Last)));
    agrees("BatchNorm2d mixed variance", &batch.running_var);

    let config = Conv1dConfig::kernel(2).stride(2).padding(1).dilation(2).groups(2);
    let conv = nn::Conv1d::<4, 6, Here>::new(config, HERE);
    no_grad(|| {
        conv.weight.copy_(&sample::<S3<6, 2, 2>, f32>(1));
        conv.bias.as_ref().unwrap().copy_(&sample::<S1<6>, f32>(2));
    });
    agrees("Conv1d", &conv.forward(&x));

    let table = nn::Embedding::<3, 2, Here>::new(HERE).padding_idx(1);
    let vectors = table.forward(&Tensor::from_array([1_i64, 2, 2], HERE));
    vectors.sum().backward();
    assert_eq!(vectors.to_array()[0], [0.0; 2]);
    assert_eq!(table.weight.grad().unwrap().to_array(), [[0.0; 2], [0.0; 2], [2.0; 2]]);
}
