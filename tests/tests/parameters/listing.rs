//! Telling the kinds of leaves apart, and switching modes.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use typetorch::prelude::*;

use crate::model::{net, paths, raw};

#[test]
fn parameters_have_pytorchs_paths_in_field_order_and_a_tie_counts_once() {
    let model = net(2);
    let expected =
        ["embed", "blocks.0.weight", "blocks.0.bias", "blocks.1.weight", "blocks.1.bias"];
    assert_eq!(paths(&model, |_| true), expected);
    assert_eq!(model.parameter_count(), 18);
    let mut visited = Vec::new();
    model.visit_parameters(|path, parameter| visited.push((path.to_owned(), parameter.numel())));
    assert_eq!(visited[2], ("blocks.0.bias".into(), 2));
    assert_eq!((visited.len(), model.flatten_parameters().len()), (5, 5));
}

#[test]
fn a_hash_maps_parameters_have_a_stable_order() {
    for _ in 0..8 {
        let keys = ["b", "10", "a", "9"];
        let map: HashMap<_, _> = keys.map(|key| (key.to_owned(), raw(&[1.0], true))).into();
        assert_eq!(paths(&map, |_| true), ["9", "10", "a", "b"]);
    }
}

#[test]
fn trainable_frozen_and_buffers_are_told_apart() {
    let mut model = (net(1), raw(&[1.0], true), raw(&[1.0], false), tch::Tensor::new());
    model.freeze("0.blocks.0.bias").unwrap();
    assert_eq!(paths(&model, Parameter::is_frozen), ["0.blocks.0.bias"]);
    assert_eq!(paths(&model, |p| !p.is_frozen()), ["0.embed", "0.blocks.0.weight", "1"]);
    let buffers: Vec<_> = model.named_buffers().into_iter().map(|(path, _)| path).collect();
    assert_eq!(buffers, ["0.blocks.0.scale", "2"]);
    assert_eq!((model.parameter_count(), model.trainable_count()), (13, 11));
}

#[test]
fn train_and_eval_reach_every_mode() {
    let mut model = (Mutex::new(net(2)), Some(Box::new(Mode::Train)));
    for (switch, mode) in
        [(Parameters::eval as fn(&mut _), Mode::Eval), (Parameters::train, Mode::Train)]
    {
        switch(&mut model);
        assert!(model.0.lock().unwrap().blocks.iter().all(|block| block.mode == mode));
        assert_eq!(model.1.as_deref(), Some(&mode));
    }
}

#[test]
fn the_prelude_leaves_an_atomics_load_alone() {
    let flag = Arc::new(AtomicBool::new(true));
    assert!(flag.load(Ordering::Relaxed) && AtomicBool::new(true).load(Ordering::Relaxed));
}

#[test]
fn the_initialisers_have_their_distributions() {
    let uniform = Parameter::<S1<40_000>, f64, Cpu>::uniform(0.5, Cpu);
    let normal = Parameter::<(Dyn,), f64, Cpu>::normal_sized([40_000], 3.0, Cpu);
    let std = |tensor: &tch::Tensor| tensor.std(true).double_value(&[]);
    assert!(uniform.as_tch().abs().max().double_value(&[]) <= 0.5);
    assert!((std(uniform.as_tch()) - 0.5 / 3f64.sqrt()).abs() < 0.01);
    assert!((std(normal.as_tch()) - 3.0).abs() < 0.1);
    assert!(!uniform.is_frozen() && !normal.is_frozen());
}

#[test]
#[should_panic(expected = "expected shape [3], found [4]")]
fn an_initialiser_checks_its_sizes() {
    let _ = Parameter::<S1<3>, f32, Cpu>::normal_sized([4], 1.0, Cpu);
}

#[test]
fn arithmetic_on_a_listed_buffer_reaches_the_model() {
    let model = (Tensor::from_array([2.0_f32, 4.0], Cpu), Tensor::from_array(3_i64, Cpu));
    for (_, mut buffer) in model.named_buffers() {
        buffer *= 2;
        let mut apart = buffer.clone();
        apart += 1;
    }
    assert_eq!((model.0.to_array(), model.1.item()), ([4.0, 8.0], 6));
}
