//! 16-bit parameters follow the `f32` run, which the other tests compare with PyTorch's.

use typetorch::optim::{Adam, AdamW, Builder, Sgd};
use typetorch::prelude::*;
use typetorch_tests::devices;

type Vector<T> = Parameter<(Dyn,), T, AnyDevice>;

fn step<T: Float>(
    weight: &mut Vector<T>,
    optimizer: &mut impl Optimizer,
    gradient: &Tensor<(Dyn,), f32>,
) {
    weight.clear_gradients();
    (weight.cast::<f32>() * gradient).sum().backward();
    optimizer.step(weight).unwrap();
}

#[test]
fn a_small_gradient_and_then_none_do_not_throw_an_f16_weight() {
    for device in devices() {
        let mut weight = Vector::<f16>::new(Tensor::ones_sized([1], device));
        let mut optimizer = Adam::new(&weight, 1e-3).unwrap();
        for gradient in [1e-3, 0.0] {
            step(&mut weight, &mut optimizer, &Tensor::full_sized([1], gradient, device));
        }
        // PyTorch gives 0.99833 in `f32`.
        assert_eq!(weight.item(), f16::from_f32(0.99833));
    }
}

/// Both runs get the same gradients, so the narrow one is the wide one, rounded.
fn follows<T: Float, O: Optimizer>(builder: &Builder<O>, elements: i64, steps: usize) {
    for device in devices().into_iter().skip(1) {
        let wave = |phase: usize| {
            let angles = Tensor::<(Dyn,), f32, _>::arange_over(0..elements, device) * 0.37
                + phase as f64 * 0.01;
            angles.sin().cast::<T>().cast::<f32>()
        };
        let (mut wide, mut narrow) =
            (Vector::<f32>::new(wave(0) / 16), Vector::<T>::new((wave(0) / 16).cast()));
        wide.replace_parameters(&[narrow.cast::<f32>().erase()]).unwrap();
        let start = narrow.detach().clone();
        let (mut first, mut second) =
            (builder.build(&wide).unwrap(), builder.build(&narrow).unwrap());
        for phase in 0..steps {
            step(&mut wide, &mut first, &wave(phase));
            step(&mut narrow, &mut second, &wave(phase));
        }
        // Vectorised and plain loops round the last bit of an `f32` differently.
        let differing = narrow.ne(wide.cast::<T>()).sum().item();
        assert!(differing <= elements / 1000, "{differing} of {elements} differ");
        assert!(narrow.ne(&start).sum().item() > elements / 2);
    }
}

#[test]
fn updates_that_are_smaller_than_the_rounding_add_up() {
    follows::<bf16, _>(&AdamW::builder(1e-5), 1037, 50);
    follows::<f16, _>(&Adam::builder(2e-6).weight_decay(0.1), 1037, 50);
    follows::<bf16, _>(&Sgd::builder(1e-5).momentum(0.9), 1037, 50);
    follows::<f16, _>(&Sgd::builder(1e-5), 1037, 50);
    follows::<bf16, _>(&AdamW::builder(1e-3), 600_011, 3);
}

#[test]
fn a_write_to_the_weight_is_not_undone_by_what_rounding_had_left() {
    let device = AnyDevice::Cpu(0);
    let mut weight = Vector::<bf16>::new(Tensor::full_sized([1], 256, device));
    let mut optimizer = Sgd::new(&weight, 1.0).unwrap();
    step(&mut weight, &mut optimizer, &Tensor::full_sized([1], -0.75, device));
    assert_eq!(weight.item().to_f32(), 256.0);
    weight *= 0.0;
    step(&mut weight, &mut optimizer, &Tensor::full_sized([1], -0.125, device));
    assert_eq!(weight.item().to_f32(), 0.125);
}

#[test]
fn no_cast_rounds_the_state_of_a_pinned_parameter_or_of_any_other() -> typetorch::Result<()> {
    #[derive(ToDevice, Parameters)]
    struct Mixed<T: Float> {
        free: Parameter<(), T, Cpu>,
        pinned: Parameter<(), f32, Cpu>,
    }
    let one = || Parameter::new(Tensor::ones(Cpu));
    let mut model = Mixed::<f32> { free: one(), pinned: one() };
    let mut optimizer = Adam::new(&model, 1e-3)?;
    ((&model.free + &model.pinned) * 1e-3).backward();
    optimizer.step(&mut model)?;

    let (mut model, mut optimizer) = (model, optimizer).to_dtype::<f16>()?;
    optimizer.follow(&model)?;
    model.clear_gradients();
    ((model.free.cast::<f32>() + &model.pinned) * 0.0).backward();
    optimizer.step(&mut model)?;
    assert!(
        (model.pinned.item() - 0.99833).abs() < 1e-5
            && (model.free.item().to_f32() - 0.99833).abs() < 5e-4
    );
    Ok(())
}
