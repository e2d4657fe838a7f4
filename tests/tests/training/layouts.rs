//! The fused kernels walk raw memory, so every layout that is not one plain run is tried.

use proptest::prelude::*;
use typetorch::Result;
use typetorch::optim::{Adam, AdamW, Builder, Sgd};
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::seeded;

use crate::reference::{assert_close, tensors, values};

fn ramp(sizes: &[i64]) -> tch::Tensor {
    let steps = tch::Tensor::arange(sizes.iter().product::<i64>(), tch::kind::INT64_CPU);
    (steps * 0.37).sin().reshape(sizes)
}

fn parameter(tensor: tch::Tensor) -> Parameter {
    Parameter::new(Tensor::from_tch(tensor).unwrap())
}

/// Takes three steps. If `foreign`, the gradients are row-major whatever their parameters are.
fn three_steps<O: Optimizer>(
    model: &mut Vec<Parameter>,
    builder: &Builder<O>,
    foreign: bool,
) -> Result<()> {
    let mut optimizer = builder.build(model)?;
    for step in 0..3 {
        model.clear_gradients();
        for parameter in model.iter().map(|parameter| parameter.as_tch()) {
            let gradient = (ramp(&parameter.size()) + step + 2).to_kind(parameter.kind());
            (parameter * &gradient).sum(None).backward();
            if foreign {
                parameter.grad().set_data(&gradient);
            }
        }
        optimizer.step(model)?;
    }
    Ok(())
}

fn matches_pytorch<O: Optimizer>(name: &str, builder: &Builder<O>) -> Result<()> {
    let expected = tensors(name);
    for foreign in [false, true] {
        let shared = ramp(&[6, 7]);
        let mut model = Vec::from(
            [
                ramp(&[5, 40]).tr(),
                ramp(&[9, 8]).slice(1, 0, 8, 3),
                ramp(&[2, 3, 4, 5]).permute([0, 3, 1, 2]),
                ramp(&[0, 3]),
                ramp(&[]),
                shared.shallow_clone(),
                shared.tr(),
                ramp(&[400, 400]),
                ramp(&[70]).to_kind(Kind::Double),
                ramp(&[70]).to_kind(Kind::BFloat16),
                ramp(&[70]).to_kind(Kind::Half),
            ]
            .map(parameter),
        );
        three_steps(&mut model, builder, foreign)?;
        for (path, found) in model.named_parameters() {
            let tolerance = if found.dtype().elt_size_in_bytes() == 2 { 2e-2 } else { 1e-5 };
            assert_close(found.as_tch(), &expected[&path], tolerance, &format!("{name}: {path}"));
        }
    }
    Ok(())
}

#[test]
fn strided_empty_overlapping_and_mixed_parameters_match_pytorch() -> Result<()> {
    matches_pytorch("layouts-sgd", &Sgd::builder(0.1).momentum(0.9).weight_decay(0.1))?;
    matches_pytorch("layouts-adamw", &AdamW::builder(0.1).weight_decay(0.1))
}

#[test]
fn sgd_takes_sparse_gradients_and_adam_refuses_them() -> Result<()> {
    let mut table = [parameter(ramp(&[6, 4]))];
    let mut optimizer = Sgd::builder(0.1).momentum(0.9).build(&table)?;
    for rows in [&[1_i64, 1, 4][..], &[0, 4]] {
        table.clear_gradients();
        let rows = tch::Tensor::from_slice(rows);
        tch::Tensor::embedding(table[0].as_tch(), &rows, -1, false, true)
            .square()
            .sum(None)
            .backward();
        optimizer.step(&mut table)?;
    }
    assert_close(table[0].as_tch(), &tensors("sparse")["table"], 1e-6, "table");

    let error = Adam::new(&table, 0.1)?.step(&mut table).unwrap_err();
    assert_eq!(
        error.to_string(),
        "`0`: Adam takes no sparse gradient: use `Sgd`, or turn off the layer's `sparse`"
    );
    Ok(())
}

#[test]
fn a_parameter_that_no_kernel_can_update_is_refused_before_any_changes() -> Result<()> {
    for (tensor, reason) in [
        (ramp(&[1]).expand([3], false), "several of its elements are one"),
        (ramp(&[3]).to_kind(Kind::ComplexFloat), "not ComplexFloat"),
    ] {
        let mut model = [parameter(ramp(&[3])), parameter(tensor)];
        model.iter().for_each(|parameter| parameter.as_tch().abs().sum(None).backward());
        let error = Sgd::new(&model, 0.1)?.step(&mut model).unwrap_err();
        assert!(error.path() == Some("1") && error.to_string().contains(reason), "{error}");
        assert!(model[0].as_tch().equal(&ramp(&[3])));
    }
    Ok(())
}

proptest! {
    #![proptest_config(seeded(16))]

    /// Enough tensors to be shared among threads, with some transposed.
    #[test]
    fn a_parameters_update_does_not_depend_on_the_others(
        shapes in prop::collection::vec((0..70_i64, 1..70_i64, any::<bool>()), 1..90),
    ) {
        let make = |&(rows, columns, flip): &(i64, i64, bool)| {
            let tensor = ramp(&[rows, columns]);
            parameter(if flip { tensor.tr() } else { tensor })
        };
        let builder = AdamW::builder(0.1);
        let mut together: Vec<_> = shapes.iter().map(make).collect();
        three_steps(&mut together, &builder, false).unwrap();
        for (shape, found) in shapes.iter().zip(values(&together)) {
            let mut apart = vec![make(shape)];
            three_steps(&mut apart, &builder, false).unwrap();
            prop_assert_eq!(&values(&apart)[0], &found);
        }
    }
}
