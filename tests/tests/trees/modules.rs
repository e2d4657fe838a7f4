//! Sub-modules are found by their type.

use std::cell::RefCell;

use typetorch::nn::{Dropout, Linear, LinearOf};
use typetorch::prelude::*;
use typetorch::{ErrorKind, Result, interop};

use crate::model::*;

#[test]
fn each_projection_gets_an_adapter() -> Result<()> {
    type Dense = LinearOf<Dyn, Dyn, Cpu>;

    #[derive(Parameters)]
    struct Projection {
        #[typetorch(flatten)]
        base: Dense,
        lora: Option<[Dense; 2]>,
    }
    let projection = |inputs| Projection { base: Dense::new_sized(inputs, 3, Cpu), lora: None };
    let mut model = (vec![projection(2), projection(5)], RefCell::new(Box::new(projection(4))));
    model.freeze("")?;
    let mut paths = Vec::new();
    model.visit_modules(|path, projection: &mut Projection| {
        let inputs = projection.base.weight.shape()[1];
        projection.lora = Some([Dense::new_sized(inputs, 1, Cpu), Dense::new_sized(1, 3, Cpu)]);
        paths.push(path.to_owned());
        Ok(())
    })?;
    assert_eq!(
        (paths, model.trainable_count()),
        (["0.0", "0.1", "1"].map(String::from).into(), 14 + 18)
    );
    Ok(())
}

#[test]
fn every_linear_is_initialised_whatever_its_sizes() -> Result<()> {
    let mut model = (net(1.0, Cpu), Linear::<3, 5, CpuN<1>, f64>::new(CpuN::<1>));
    model.visit_modules_like::<Linear<1, 1>>(|_, linear| {
        linear.map_parameters(|_, p| p.zeros_like() + 7)
    })?;
    assert_eq!(firsts(&model), [7., 7., 1., 1., 0., 1., 0., 7., 7., 7., 1., 7., 7.]);

    model
        .part_mut("0.head")?
        .visit_modules_like::<Linear<1, 1>>(|_, linear| linear.freeze("bias"))?;
    assert_eq!(model.parameter_count() - model.trainable_count(), 2);
    let wrong = model.visit_modules_like::<Linear<1, 1>>(|_, linear| {
        linear.map_parameters(|_, p| p.sum().erase())
    });
    refused(wrong, ErrorKind::Shape, "0.body.weight");
    let mut part = model.part_mut("0")?.except("0.norm")?;
    refused(part.visit_modules_like::<Net<Cpu>>(|_, net| net.freeze("")), ErrorKind::Invalid, "");
    refused(model.visit_modules(|_, _: &mut Linear<9, 9>| Ok(())), ErrorKind::Invalid, "");
    Ok(())
}

#[test]
fn boxed_layers_and_tchs_layers_are_found() -> Result<()> {
    #[typetorch::boxed]
    trait Layer {}
    impl Layer for Dropout {}

    let store = interop::nn::VarStore::new(tch::Device::Cpu);
    let linear = interop::nn::linear(store.root(), 2, 2, Default::default());
    let mut model = (vec![Box::new(Dropout::new(0.5)) as Box<dyn Layer>], linear);
    let mut found = Vec::new();
    model.visit_modules(|path, dropout: &mut Dropout| {
        found.push((path.to_owned(), dropout.p));
        Ok(())
    })?;
    model.visit_modules(|_, linear: &mut interop::nn::Linear| {
        linear.bs = None;
        Ok(())
    })?;
    let conv = interop::nn::conv2d(store.root(), 1, 1, 1, Default::default());
    let mut layers = (conv, interop::nn::batch_norm2d(store.root(), 3, Default::default()));
    layers.visit_modules(|_, conv: &mut interop::nn::Conv2D| conv.freeze("bias"))?;
    layers.visit_modules_like::<interop::nn::BatchNorm>(|_, norm| norm.freeze(""))?;
    assert_eq!(layers.trainable_count(), 1);
    assert_eq!((found, model.parameter_count()), (vec![("0.0".into(), 0.5)], 4));
    Ok(())
}
