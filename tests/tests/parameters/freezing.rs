//! Freezing by path.

use std::collections::BTreeMap;

use proptest::prelude::*;
use typetorch::prelude::*;
use typetorch_tests::{devices, seeded};

use crate::model::{Net, net, paths, raw, values};

fn frozen_by(pattern: &str) -> Vec<String> {
    let mut model = net(11);
    model.freeze(pattern).unwrap();
    paths(&model, Parameter::is_frozen)
}

#[test]
fn a_path_picks_whole_segments_and_everything_below() {
    for typed in ["blocks.1", "blocks.1.", " blocks.1 ", "blocks.1.*", "blocks.1.**", "**.1"] {
        assert_eq!(frozen_by(typed), ["blocks.1.weight", "blocks.1.bias"], "{typed}");
    }
    assert_eq!(frozen_by("blocks.1*.bias"), ["blocks.1.bias", "blocks.10.bias"]);
    assert_eq!(frozen_by("**.bias").len(), 11);
    assert_eq!([frozen_by("").len(), frozen_by("**").len(), frozen_by("*").len()], [23; 3]);
}

#[test]
fn a_tie_freezes_under_either_name() {
    assert_eq!(frozen_by("head"), ["embed"]);
}

#[test]
fn a_path_that_matches_nothing_is_an_error_with_the_near_one() {
    let mut model = net(2);
    let near = [
        ("block.1", "blocks.1"),
        ("Blocks.0.Weight", "blocks.0.weight"),
        ("blocks[1]", "blocks.1"),
        ("bias", "**.bias"),
        ("emb", "embed"),
    ];
    for (typed, meant) in near {
        let expected = format!("`{typed}` matches no parameter: did you mean `{meant}`?");
        assert_eq!(model.freeze(typed).unwrap_err().to_string(), expected);
        assert_eq!(model.unfreeze(typed).unwrap_err().to_string(), expected);
    }
    assert!(model.freeze("blocks.0.scale").unwrap_err().to_string().contains("only buffers"));
    assert_eq!(model.trainable_count(), model.parameter_count());
}

#[test]
fn a_frozen_parameter_loses_its_gradient_and_gets_none_until_it_is_unfrozen() {
    for device in devices() {
        let mut model = Net::new(1, device);
        model.backward();
        model.freeze("blocks").unwrap();
        model.backward();
        assert_eq!(paths(&model, |p| p.grad().is_some()), ["embed"]);
        let mut model = model.to_device(device).unwrap();
        model.unfreeze("blocks.0.bias").unwrap();
        model.backward();
        assert_eq!(paths(&model, |p| p.grad().is_some()), ["embed", "blocks.0.bias"]);
    }
}

#[test]
fn raw_parameters_thaw_again_and_raw_buffers_stay_buffers() {
    let mut model = vec![(raw(&[1.0], true), raw(&[2.0], false), tch::Tensor::from(3_i64))];
    model.freeze("0").unwrap();
    assert_eq!(model.trainable_count(), 0);
    model.unfreeze("0").unwrap();
    assert_eq!(paths(&model, |_| true), ["0.0"]);

    model.freeze("").unwrap();
    let mut moved = model.to_device(CpuN::<1>).unwrap();
    moved.unfreeze("*.0").unwrap();
    assert_eq!(paths(&moved, |_| true), ["0.0"]);
    assert!(moved.unfreeze("0.2").is_err());
}

#[test]
fn a_view_that_was_taken_while_frozen_trains_after_unfreezing() {
    let mut weight = Parameter::<S2<2, 2>, f32, Cpu>::normal(1.0, Cpu);
    weight.freeze("").unwrap();
    let mut model = (weight.t(), weight);
    model.unfreeze("").unwrap();
    model.0.as_tch().sum(None).backward();
    assert_eq!(values(&model.1.as_tch().grad()), [1.0; 4]);
}

/// The meaning of a pattern, by trying every way.
fn covers(pattern: &[&str], path: &[&str]) -> bool {
    match (pattern, path) {
        ([], _) => true,
        (["**", rest @ ..], _) => (0..=path.len()).any(|skip| covers(rest, &path[skip..])),
        (_, []) => false,
        ([head, rest @ ..], [first, others @ ..]) => {
            let fits = head.split_once('*').map_or(head == first, |(start, end)| {
                first.strip_prefix(start).is_some_and(|left| left.ends_with(end))
            });
            fits && covers(rest, others)
        }
    }
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_pattern_freezes_just_what_it_covers(
        pattern in prop::collection::vec(prop::sample::select(&["a", "ab", "*", "**", "a*", "*b", "a*a"][..]), 1..5),
        path in prop::collection::vec(prop::sample::select(&["a", "b", "ab", "aba"][..]), 1..6),
    ) {
        let mut model = BTreeMap::from([(path.join("."), raw(&[1.0], true))]);
        prop_assert_eq!(model.freeze(&pattern.join(".")).is_ok(), covers(&pattern, &path));
    }
}
