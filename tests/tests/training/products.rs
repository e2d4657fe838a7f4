//! Linear layers that are large enough for another kernel than libtorch's choice, and those with adapters.

use anyhow::Result;
use typetorch::nn::{Linear, LinearOf, LoraLinear};
use typetorch::prelude::*;
use typetorch::tch::Kind;

use crate::reference::assert_close;

#[test]
fn results_and_two_orders_of_gradients_are_libtorchs() -> Result<()> {
    let cases = [(Kind::Float, 1e-4), (Kind::Half, 2e-2)].into_iter();
    for ((kind, tolerance), case) in cases.flat_map(|dtype| (0..8).map(move |case| (dtype, case))) {
        let random = |sizes: &[i64]| tch::Tensor::randn(sizes, (kind, tch::Device::Cpu)) / 8.0;
        let x = if case & 1 == 0 {
            random(&[3, 70, 300])
        } else {
            random(&[300, 3, 140]).permute([1, 2, 0]).slice(1, 0, 140, 2)
        };
        let weight = if case & 2 == 0 { random(&[170, 300]) } else { random(&[300, 170]).tr() };
        let inputs = [(x, case != 4), (weight, case != 5), (random(&[170]), case != 6)];
        let [ours, theirs] = [kind, Kind::Double].map(|kind| {
            let [x, weight, bias] = inputs
                .each_ref()
                .map(|(one, trains)| one.to_kind(kind).detach().set_requires_grad(*trains));
            let y = if kind == Kind::Double {
                x.linear(&weight, Some(&bias))
            } else {
                let weight =
                    Tensor::<(Dyn, Dyn), AnyDType, Cpu>::from_tch(weight.shallow_clone()).unwrap();
                let bias = Tensor::from_tch(bias.shallow_clone()).unwrap();
                Tensor::<AnyShape, _, _>::from_tch(x.shallow_clone())
                    .unwrap()
                    .linear(&weight, Some(&bias))
                    .into_tch()
            };
            let trained =
                Vec::from_iter([x, weight, bias].into_iter().filter(tch::Tensor::requires_grad));
            let first =
                tch::Tensor::run_backward(&[y.sin().sum(Kind::Double)], &trained, true, true);
            (first[0].sin().sum(Kind::Double) / 64.0).backward();
            Vec::from_iter(
                [y].into_iter().chain(first).chain(trained.iter().map(tch::Tensor::grad)),
            )
        });
        for (ours, theirs) in ours.iter().zip(theirs) {
            assert_close(ours, &theirs.to_kind(kind), tolerance, &format!("{kind:?} {case}"));
        }
    }
    Ok(())
}

#[test]
fn an_adapter_starts_at_zero_and_merges_into_its_base() -> Result<()> {
    let base = Linear::<6, 5, Cpu>::new(Cpu);
    let (mut layer, x) =
        (LoraLinear::from(base.to_device(Cpu)?), Tensor::<S2<3, 6>, f32, _>::randn(Cpu));
    assert!(layer.add_adapter(0, 1.0, 0.0).is_err() && layer.add_adapter(2, 1.0, 1.5).is_err());
    layer.add_adapter(2, 3.0, 0.0)?;
    assert!(layer.add_adapter(2, 3.0, 0.0).is_err() && layer.forward(&x).equal(&base.forward(&x)));

    layer.part_mut("lora_B")?.map_parameters(|_, up| up.randn_like())?;
    let (adapted, weights) = (layer.forward(&x), layer.named_parameters());
    assert_eq!(
        Vec::from_iter(weights.iter().map(|named| &*named.0)),
        ["weight", "bias", "lora_A.weight", "lora_B.weight"]
    );
    let change =
        x.as_tch().matmul(&weights[2].1.as_tch().tr()).matmul(&weights[3].1.as_tch().tr()) * 1.5;
    assert_close(adapted.as_tch(), &(base.forward(&x).into_tch() + change), 1e-5, "adapted");
    layer.merge()?;
    let merged: LinearOf<_, _, _> = layer.base;
    assert_close(merged.forward(&x).as_tch(), adapted.as_tch(), 1e-5, "merged");
    Ok(())
}
