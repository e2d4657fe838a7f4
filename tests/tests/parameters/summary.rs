//! The table of a model.

use std::collections::BTreeMap;

use typetorch::prelude::*;

use crate::model::{net, raw};

#[test]
fn forty_eight_layers_fit_on_a_screen_and_those_that_differ_stand_out() {
    let mut model = net(48);
    model.freeze("blocks.0.weight").unwrap();
    model.blocks[47].scale = Tensor::ones(AnyDevice::Cpu(1));
    let expected = "\
path                    shape   dtype  device  elements  role
embed                   [3, 2]  f32    cpu            6  trainable
blocks.0.weight         [2, 2]  f32    cpu            4  frozen
blocks.{0..=47}.bias    [2]     f32    cpu           96  trainable
blocks.{0..=46}.scale   [2]     f32    cpu           94  buffer
blocks.{1..=47}.weight  [2, 2]  f32    cpu          188  trainable
blocks.47.scale         [2]     f32    cpu:1          2  buffer
head                    [3, 2]  f32    cpu            0  tied to embed
parameters: 294 (290 trainable, 4 frozen); buffers: 96
memory: 1.5 KiB on cpu, 8 B on cpu:1";
    assert_eq!(model.summary().to_string(), expected);
}

#[test]
fn nested_lists_fold_too_and_large_numbers_are_grouped() {
    let experts = || (0..64).map(|_| raw(&[0.0; 500], true)).collect::<Vec<_>>();
    let table = (0..48).map(|_| experts()).collect::<Vec<_>>().summary().to_string();
    assert_eq!(table.lines().count(), 4);
    assert!(table.contains("{0..=47}.{0..=63}  [500]  f32    cpu     1,536,000"), "{table}");
}

#[test]
fn lists_fold_at_every_level_of_a_deep_chain() {
    #[derive(Parameters)]
    struct Level {
        weights: [tch::Tensor; 2],
        next: Vec<Level>,
    }
    let level = |next| vec![Level { weights: [(); 2].map(|()| raw(&[0.0], true)), next }];
    let table = (0..200).fold(Vec::new(), |next, _| level(next)).summary().to_string();
    let paths = table.lines().skip(1).map(|line| line.split(' ').next().unwrap());
    let expected = (0..200).map(|depth| format!("0.{}weights.{{0..=1}}", "next.0.".repeat(depth)));
    assert!(paths.take(200).eq(expected) && table.lines().count() == 203, "{table}");
}

#[test]
fn alternating_layers_fit_on_a_screen() {
    let layers: Vec<_> = (0..48).map(|i| raw(&vec![0.0; 1 + i % 2], true)).collect();
    let table = layers.summary().to_string();
    assert!(table.contains("{0,2,..,46}  [1]") && table.contains("{1,3,..,47}  [2]"), "{table}");
}

#[test]
fn ties_within_layers_and_across_them_fold() {
    let shared = raw(&[0.0], true);
    let layer = |own: tch::Tensor| (own.shallow_clone(), own, shared.shallow_clone());
    let layers: Vec<_> = (0..48).map(|_| layer(raw(&[0.0], true))).collect();
    let table = layers.summary().to_string();
    assert!(table.contains("tied to {0..=47}.0\n") && table.contains("tied to 0.2\n"), "{table}");
    assert_eq!(table.lines().count(), 7);
}

#[test]
fn views_are_marked_and_keys_stay_on_their_line() {
    let weight = raw(&[1.0, 2.0], true);
    let model = BTreeMap::from([("a\n\u{1b}b".to_owned(), (weight.narrow(0, 0, 1), weight))]);
    assert!(model.summary().to_string().contains(r"view of a\n\u{1b}b.1"), "{}", model.summary());
}
