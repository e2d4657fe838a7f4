//! Clipping and averaging give libtorch's numbers, for tensors of any size, layout and dtype.

use proptest::prelude::*;
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::devices_but_mps;

/// Rows, columns, whether it is stored transposed, and whether it is `f64`.
type Form = (i64, i64, bool, bool);

fn values(&(rows, columns, is_turned, is_wide): &Form, phase: f64) -> tch::Tensor {
    let kind = if is_wide { Kind::Double } else { Kind::Float };
    let all = (tch::Tensor::arange(rows * columns, (kind, tch::Device::Cpu)) + phase).sin();
    if is_turned { all.view([columns, rows]).tr() } else { all.view([rows, columns]) }
}

fn model(forms: &[Form], phase: f64, device: AnyDevice) -> Vec<Parameter> {
    let new =
        |form| Parameter::new(Tensor::from_tch(values(form, phase).to(device.into())).unwrap());
    forms.iter().map(new).collect()
}

fn is_close(found: &tch::Tensor, expected: &tch::Tensor) -> bool {
    found.to(tch::Device::Cpu).allclose(expected, 1e-5, 1e-6, false)
}

fn forms() -> impl Strategy<Value = Vec<Form>> {
    let form = (0..14_i64, 1..14_i64, any::<bool>(), prop::bool::weighted(0.2));
    prop::collection::vec(form, 1..9)
}

proptest! {
    #![proptest_config(typetorch_tests::seeded(24))]

    #[test]
    fn a_clip_scales_by_the_norm_of_all(forms in forms(), limit in 0.1..30.0) {
        let squares = forms.iter().map(|form| values(form, 1.0).square().sum(Kind::Double));
        let expected = squares.map(|sum| sum.double_value(&[])).sum::<f64>().sqrt();
        for device in devices_but_mps() {
            let mut model = model(&forms, 1.0, device);
            model.iter().for_each(|weight| (weight.square().sum() * 0.5).backward());
            prop_assert!((model.clip_gradient_norm(limit).unwrap() - expected).abs() < 1e-4);
            for (weight, form) in model.iter().zip(&forms) {
                let scaled = values(form, 1.0) * (limit / (expected + 1e-6)).min(1.0);
                prop_assert!(is_close(weight.grad().unwrap().as_tch(), &scaled));
            }
        }
    }

    #[test]
    fn an_average_is_libtorchs_and_counts_as_a_write(forms in forms(), turned: u8, weight in -0.5..1.5) {
        let turn = |(bit, form): (usize, &Form)| (form.0, form.1, turned >> bit & 1 == 1, form.3);
        let others = Vec::from_iter(forms.iter().enumerate().map(turn));
        for device in devices_but_mps() {
            let (mut average, mut other) = (model(&forms, 1.0, device), model(&others, 2.0, device));
            other.freeze("0").unwrap();
            let stale = Vec::from_iter(average.iter().map(|own| own.square().sum()));
            average.lerp_towards(&other, weight).unwrap();
            for (index, own) in average.iter().enumerate() {
                let expected = values(&forms[index], 1.0).lerp(&values(&others[index], 2.0), weight);
                prop_assert!(is_close(own.as_tch(), &expected));
                prop_assert!(own.numel() == 0 || stale[index].try_backward().is_err());
            }
        }
    }
}
