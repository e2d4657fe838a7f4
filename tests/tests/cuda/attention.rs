//! Whichever kernel a card takes for attention, it gives what the formula does in `f64`.

use typetorch::nn::Attention;
use typetorch::prelude::*;
use typetorch::tch::Kind;

use crate::support::{HOST, on_cards, random};

type Heads = Tensor<(Dyn, Dyn, Dyn, Dyn), AnyDType, AnyDevice>;

const KEYS: i64 = 37;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Hiding {
    Nothing,
    Causal,
    /// Causal too, so that the first queries of one text see no key.
    Padding,
    Bias,
}

/// The second text starts with five positions of padding.
fn is_text(device: AnyDevice) -> tch::Tensor {
    let positions = tch::Tensor::arange(KEYS, (Kind::Int64, device.into()));
    tch::Tensor::stack(&[positions.ge(0), positions.ge(5)], 0)
}

fn by_formula([q, k, v, bias]: &[tch::Tensor; 4], hiding: Hiding) -> tch::Tensor {
    let [k, v] = [k, v].map(|x| x.repeat_interleave_self_int(q.size()[1] / k.size()[1], 1, None));
    let scores = q.matmul(&k.transpose(2, 3)) / (q.size()[3] as f64).sqrt();
    let all = scores.ones_like().to_kind(Kind::Bool);
    let (scores, seen) = match (hiding, all.tril(KEYS - q.size()[2])) {
        (Hiding::Nothing, _) => (scores, all),
        (Hiding::Bias, _) => (scores + bias, all),
        (Hiding::Causal, earlier) => (scores, earlier),
        (Hiding::Padding, earlier) => {
            (scores, earlier.logical_and(&is_text(HOST).view([2, 1, 1, KEYS])))
        }
    };
    let weights = scores.exp() * seen;
    (&weights / weights.sum_dim_intlist(-1, true, None).clamp_min(1e-30)).matmul(&v)
}

fn by_kernel(inputs: &[tch::Tensor; 4], hiding: Hiding, card: AnyDevice) -> tch::Tensor {
    let [q, k, v, bias] = inputs.each_ref().map(|x| Heads::from_tch(x.shallow_clone()).unwrap());
    let is_text = Tensor::<(Dyn, Dyn), bool, _>::from_tch(is_text(card)).unwrap();
    let options = match hiding {
        Hiding::Nothing => Attention::new(),
        Hiding::Causal => Attention::new().causal(),
        Hiding::Padding => Attention::new().causal().padding(&is_text),
        Hiding::Bias => Attention::new().bias(&bias),
    };
    q.attend(&k, &v, options).into_tch()
}

/// The result, and then if `trains` the gradient of each input that has one.
fn outcome(
    inputs: &[tch::Tensor; 4],
    (kind, device): (Kind, AnyDevice),
    trains: bool,
    attend: impl Fn(&[tch::Tensor; 4]) -> tch::Tensor,
) -> Vec<tch::Tensor> {
    let copy = |x: &tch::Tensor| x.to_device_(device.into(), kind, false, true);
    let inputs = inputs.each_ref().map(|x| copy(x).set_requires_grad(trains));
    let result = attend(&inputs);
    trains.then(|| result.square().sum(None).backward());
    let all = [result].into_iter().chain(inputs.iter().map(tch::Tensor::grad));
    all.filter(tch::Tensor::defined).map(|x| x.to(tch::Device::Cpu).to_kind(Kind::Double)).collect()
}

#[test]
fn results_and_gradients_agree_with_the_formula() {
    on_cards(|[card]| {
        manual_seed(0);
        let kinds = [(Kind::BFloat16, 2e-2), (Kind::Half, 3e-3), (Kind::Float, 1e-5)];
        // The numbers of queries and of the keys' heads, and the width of the values.
        let shapes =
            [[KEYS, 2, 64], [KEYS, 8, 64], [1, 2, 64], [1, 8, 64], [6, 2, 64], [KEYS, 2, 32]];
        let hidings = [Hiding::Nothing, Hiding::Causal, Hiding::Padding, Hiding::Bias];
        for (kind, tolerance) in kinds {
            for ([queries, heads, width], hiding) in
                shapes.iter().flat_map(|&x| hidings.map(|y| (x, y)))
            {
                let sizes = [
                    [2, 8, queries, 64],
                    [2, heads, KEYS, 64],
                    [2, heads, KEYS, width],
                    [1, 8, 1, KEYS],
                ];
                let inputs = sizes.map(|sizes| random(&sizes, kind));
                for trains in [false, true] {
                    let expected =
                        outcome(&inputs, (Kind::Double, HOST), trains, |x| by_formula(x, hiding));
                    let found =
                        outcome(&inputs, (kind, card), trains, |x| by_kernel(x, hiding, card));
                    assert_eq!(found.len(), expected.len());
                    for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
                        let error = ((found - expected).norm() / expected.norm()).double_value(&[]);
                        assert!(
                            error < tolerance,
                            "{kind:?} {sizes:?} {hiding:?} {trains}, {index}: {error}"
                        );
                    }
                }
            }
        }
        Ok(())
    });
}
