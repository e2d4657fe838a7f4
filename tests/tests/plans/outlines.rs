//! A model is constructed with no memory behind it, and gets its constructor's values when it needs any.

use typetorch::nn::{EmbeddingOf, LayerNormOf, LinearOf};
use typetorch::{Result, prelude::*};
use typetorch_tests::process::{alone, status_mib};

use crate::model::{CPU, Net, values};

type Matrix = Tensor<(Dyn, Dyn), f32, Cpu>;

#[test]
fn terabytes_take_no_memory_however_they_are_computed() {
    alone(|| {
        let (side, before) = (1 << 19, status_mib("VmHWM"));
        let model = outline(|| {
            let random = || Matrix::randn_sized([side, side], Cpu);
            let mut layer = LinearOf::<Dyn, Dyn, Cpu>::new_sized(side, side, Cpu);
            layer.map_parameters(|_, x| x.randn_like() * 0.02).unwrap();
            let layer = layer.map_tensors(|_, x| x + 1.0).unwrap();
            (
                layer.to_dtype::<bf16>().unwrap().into_device(CPU).unwrap(),
                EmbeddingOf::<Dyn, Dyn, Cpu>::new_sized(side, side, Cpu).padding_idx(0),
                LayerNormOf::<Dyn, Cpu>::new_sized(side * side, Cpu),
                Parameter::new((random() * 0.02).clamp(-0.04, 0.04).t().contiguous()),
                Parameter::new((random() + random()).cast::<f16>()),
                Matrix::ones_sized([side, side], Cpu).tril(0),
            )
        });
        assert_eq!(model.parameter_count(), 6 * side * side + side);
        assert!(model.summary().to_string().ends_with("memory: 6.0 TiB not allocated"));
        assert_eq!(model.bytes_per_device().unwrap().values().sum::<usize>(), 0);
        assert!(format!("{:?}", model.0).contains("<not in memory>"));
        assert!(status_mib("VmHWM") - before < 50);
    });
}

#[test]
fn values_are_those_that_the_constructor_computes() -> Result<()> {
    let construct = || {
        let mut ramp = Tensor::<(Dyn,), f32, Cpu>::arange_over(0..6, Cpu).reshape(to![2, 3]);
        let sum = Tensor::<S2<2, 3>, f32, Cpu>::full(2.0, Cpu) * &ramp;
        ramp.fill_(9.0);
        let earlier = sum.t().contiguous();
        sum.select(At::<0>, at!(1)).fill_(7.0);
        let total = (&sum + 1.0).sum().item();
        let (sorted, _) = (-&earlier).sort(Last);
        let long = (0..200).fold(earlier.ones_like(), |x, _| (&x + &x) / 2.0 + 1.0);
        ramp += Tensor::<(), f32, Cpu>::ones(Cpu);
        (sum, earlier, sorted, long, ramp, Tensor::<(), f32, _>::full(total, Cpu))
    };
    assert_eq!(values(&outline(construct)), values(&construct()));
    Ok(())
}

#[test]
fn random_values_follow_the_seed_and_keep_their_relations() {
    alone(|| {
        let construct = |seed| {
            manual_seed(seed);
            outline(|| {
                let first = Matrix::randn_sized([100, 100], Cpu);
                (&first * 2.0, first, Matrix::randn_sized([100, 100], Cpu))
            })
        };
        let model = construct(1);
        let (twice, first, second) = model.to_device(Cpu).unwrap();
        assert!(twice.equal(&(&first * 2.0)) && !first.equal(&second));
        assert!((first.square().mean().item() - 1.0).abs() < 0.1);
        assert_eq!(values(&model), values(&construct(1)));
        assert_ne!(values(&model), values(&construct(2)));
    });
}

#[test]
fn ties_and_stored_views_survive() -> Result<()> {
    let model = outline(|| {
        let weight = Parameter::<S2<3, 2>, f32, Cpu>::normal(1.0, Cpu);
        (weight.t(), weight.tied(), weight)
    });
    let (view, tie, weight) = model.to_dtype::<f64>()?.into_device(Cpu)?;
    no_grad(|| weight.fill_(3.0));
    assert_eq!((view.to_vec(), tie.to_vec()), (vec![3.0; 6], vec![3.0; 6]));
    view.sum().backward();
    assert_eq!(tie.grad().unwrap().to_vec(), [1.0; 6]);
    Ok(())
}

#[test]
fn a_model_from_scratch_is_the_same_under_any_plan_and_is_refused_without_one() -> Result<()> {
    let mut model = outline(|| Net::new(3));
    let failure = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| model.infer()));
    assert!(failure.unwrap_err().downcast_ref::<String>().unwrap().contains("apply a `Plan`"));

    let whole = model.to_device(CPU)?;
    let tight = Plan::for_inference(&model, &"cpu=200KiB".parse()?)?.apply(&mut model);
    assert!(tight.unwrap_err().to_string().contains("`load` the model first"));
    Plan::for_inference(&model, &"cpu=200KiB,cpu:1=1MiB".parse()?)?.apply(&mut model)?;
    assert_eq!((model.devices().len(), model.infer()?), (2, whole.infer()?));
    Ok(())
}
