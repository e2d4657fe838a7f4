//! Models that were cast and moved have the right gradients, and find minima.

use typetorch::Result;
use typetorch::nn::Linear;
use typetorch::optim::{Adam, Builder, Sgd};
use typetorch::prelude::*;
use typetorch_tests::devices_but_mps;

use crate::reference::values;

type Scalar<T, D> = Tensor<(), T, D>;

#[derive(ToDevice, Parameters)]
struct Point<D: Device, T: Float> {
    x: Parameter<(), T, D>,
    y: Parameter<(), T, D>,
}

impl<D: Device, T: Float> Point<D, T> {
    /// Convex, and least at (1, 1).
    fn quadratic(&self) -> Scalar<T, D> {
        (&self.x + &self.y - 2.0).square() * 4.0 + (&self.x - 1.0).square() * 9.0
    }

    /// Least at (1, 1).
    fn rosenbrock(&self) -> Scalar<T, D> {
        (&self.x - 1.0).square() + (&self.y - self.x.square()).square() * 100.0
    }
}

fn finds_minima<O: Optimizer>(builder: &Builder<O>, steps: usize) -> Result<()> {
    let zero = || Parameter::new(Scalar::<f32, Cpu>::zeros(Cpu));
    let start = Point { x: zero(), y: zero() };
    for device in devices_but_mps().into_iter().skip(1) {
        for function in [Point::quadratic, Point::rosenbrock] {
            let mut point = start.to_dtype::<f64>()?.to_device(device)?;
            let mut optimizer = builder.build(&point)?;
            for _ in 0..steps {
                point.clear_gradients();
                function(&point).backward();
                optimizer.step(&mut point)?;
            }
            let found = values(&point).concat();
            assert!(found.iter().all(|value| (value - 1.0).abs() < 0.02), "{found:?}");
        }
    }
    Ok(())
}

#[test]
fn sgd_finds_the_minima() -> Result<()> {
    finds_minima(&Sgd::builder(0.0019), 6000)
}

#[test]
fn momentum_finds_the_minima() -> Result<()> {
    finds_minima(&Sgd::builder(0.001).momentum(0.9), 1500)
}

#[test]
fn adam_finds_the_minima() -> Result<()> {
    finds_minima(&Adam::builder(0.05).betas(0.9, 0.99), 400)
}

#[test]
fn mixed_dtypes_an_empty_parameter_and_two_devices_have_the_analytic_gradients() -> Result<()> {
    let first: Linear<2, 2, Cpu> = Linear {
        weight: Parameter::new(Tensor::from_array([[1.0, 2.0], [3.0, 4.0]], Cpu)),
        bias: None,
    };
    let second: Linear<2, 1, CpuN<1>, f64> =
        Linear { weight: Parameter::new(Tensor::from_array([[5.0, 6.0]], CpuN::<1>)), bias: None };
    let empty: Parameter<S1<0>, f64, CpuN<1>> = Parameter::new(Tensor::zeros(CpuN::<1>));

    let hidden = first.forward(&Tensor::from_array([7.0, 8.0], Cpu)).cast::<f64>();
    (second.forward(&hidden.to_device(CpuN::<1>)?).sum() + empty.sum()).backward();
    assert_eq!(first.weight.grad().unwrap().to_array(), [[35.0, 40.0], [42.0, 48.0]]);
    assert_eq!(second.weight.grad().unwrap().to_array(), [[23.0, 53.0]]);
    assert_eq!(empty.grad().unwrap().shape(), [0]);

    let mut model = (first, second, empty);
    Sgd::new(&model, 0.5)?.step(&mut model)?;
    assert_eq!(values(&model), [vec![-16.5, -18.0, -18.0, -20.0], vec![-6.5, -20.5], vec![]]);
    Ok(())
}
