//! A zip updates a tree in place from another.

use std::collections::BTreeMap;

use proptest::prelude::*;
use typetorch::prelude::*;
use typetorch::{ErrorKind, Result};
use typetorch_tests::process::{alone, status_mib};
use typetorch_tests::{devices_but_mps, seeded};

use crate::model::*;

#[test]
fn an_average_steps_a_tie_once_and_copies_counters() -> Result<()> {
    for device in devices_but_mps() {
        let (mut average, mut model) = (net(1.0, Cpu), net(5.0, device).to_dtype::<bf16>()?);
        model.norm.num_batches_tracked += 7;
        model.cache += 1;
        average.lerp_towards(&model, 0.25)?;
        assert_eq!(firsts(&average), [2., 2., 2., 2., 0., 1., 7., 2., 2., 2., 1.]);
        assert_eq!(average.trainable_count(), 12);
    }
    Ok(())
}

#[test]
fn the_closure_can_replace_a_tensor_or_write_it() -> Result<()> {
    let (mut own, other) = (net(5.0, Cpu), net(2.0, Cpu));
    own.zip_tensors(&other, |_, own, other| *own -= other)?;
    own.zip_tensors(&other, |_, own, other| {
        drop(own.as_tch().shallow_clone().g_mul_(other.as_tch()))
    })?;
    assert_eq!(firsts(&own), [6., 6., 6., 6., 0., 0., 0., 6., 6., 6., 1.]);
    refused(
        own.zip_tensors(&other, |_, own, _| *own = own.sum().erase()),
        ErrorKind::Shape,
        "body.weight",
    );
    Ok(())
}

#[test]
fn the_first_difference_is_named_and_nothing_changes() {
    let named = |tensors: &[(&'static str, i64)]| {
        let tensor = |&(name, len)| (name, tch::Tensor::full([len], len, tch::kind::FLOAT_CPU));
        BTreeMap::from_iter(tensors.iter().map(tensor))
    };
    let mut own = named(&[("a", 1), ("c", 2), ("d", 3)]);
    for (other, path) in [
        (named(&[("a", 1), ("d", 4)]), "c"),
        (named(&[("a", 1), ("b", 1), ("c", 2), ("d", 4)]), "b"),
        (named(&[("a", 1), ("c", 3), ("d", 4)]), "c"),
        (named(&[("a", 1), ("c", 2), ("d", 3), ("e", 1)]), "e"),
    ] {
        refused(own.zip_tensors(&other, |_, own, _| *own *= 0), ErrorKind::Shape, path);
        assert_eq!(firsts(&own), [1.0, 2.0, 3.0]);
    }
    let (mut tied, mut untied) = (net(1.0, Cpu), net(2.0, Cpu));
    untied.head.weight = untied.head.weight.to_device(Cpu).unwrap();
    refused(tied.lerp_towards(&untied, 0.5), ErrorKind::Tie, "head.weight");
    untied.lerp_towards(&tied, 0.5).unwrap();
    assert_eq!(firsts(&untied.head), [1.5; 2]);
}

#[test]
fn an_average_that_16_bits_would_lose_is_refused() -> Result<()> {
    let mut narrow = net(1.0, Cpu).to_dtype::<f16>()?;
    refused(narrow.lerp_towards(&net(2.0, Cpu), 1e-3), ErrorKind::DType, "body.weight");
    refused(narrow.lerp_towards(&net(1e5, Cpu), 0.5), ErrorKind::DType, "body.weight");
    refused(narrow.lerp_towards(&net(2.0, Cpu), f64::NAN), ErrorKind::Invalid, "");
    assert_eq!(firsts(&narrow)[0], 1.0);
    Ok(())
}

#[test]
fn an_average_takes_no_further_memory() {
    alone(|| {
        let model =
            || [(); 2].map(|()| Parameter::new(Tensor::<S2<4096, 4096>, f32, _>::ones(Cpu)));
        let (mut average, model) = (model(), model());
        let before = status_mib("VmHWM");
        average.lerp_towards(&model, 1e-3).unwrap();
        assert!(status_mib("VmHWM") - before < 16);
    });
}

#[test]
fn an_average_of_masks_keeps_their_infinities() -> Result<()> {
    let mask = |last| Tensor::from_array([f32::NEG_INFINITY, 1.0, last], Cpu);
    let mut average = mask(f32::INFINITY);
    average.lerp_towards(&(mask(2.0) * 5), 0.25)?;
    assert_eq!(average.to_array(), [f32::NEG_INFINITY, 2.0, f32::INFINITY]);
    Ok(())
}

#[test]
fn a_tie_whose_first_handle_is_transient_is_met_once() -> Result<()> {
    #[derive(ToDevice, Parameters)]
    struct Model(#[typetorch(transient)] Parameter, Parameter, Parameter);
    let model = |value: f32| {
        let weight = Parameter::new(Tensor::from_array([value], Cpu).erase());
        Model(weight.tied(), weight.tied(), weight)
    };
    let mut own = model(1.0).map_tensors(|_, tensor| tensor * 2)?;
    own.lerp_towards(&model(4.0), 0.5)?;
    assert_eq!(firsts(&own), [3.0; 3]);
    Ok(())
}

#[test]
fn two_values_for_one_element_are_refused() {
    let table = tch::Tensor::ones([3], tch::kind::FLOAT_CPU);
    let mut views = [table.narrow(0, 0, 2), table.narrow(0, 1, 2)];
    let scaled = |path: &str, tensor: &Tensor| tensor * i64::from(path == "0");
    refused(views.map_tensors(scaled), ErrorKind::Tie, "1");
    let other = views.to_device(Cpu).unwrap();
    refused(
        views.zip_tensors(&other, |path, own, _| *own = scaled(path, own)),
        ErrorKind::Tie,
        "1",
    );
    assert_eq!(values(&table), [1.0; 3]);
}

proptest! {
    #![proptest_config(seeded(64))]

    /// The other tree's views may be on the same table as this one's.
    #[test]
    fn overlapping_views_are_updated_once_from_the_old_values(
        views in prop::collection::vec((0..8_i64, 1..5_i64), 1..5),
        shift in 0..4_i64,
        same_table: bool,
    ) {
        let table = tch::Tensor::arange(16, tch::kind::DOUBLE_CPU).square();
        let (before, source) = (table.copy(), if same_table { table.shallow_clone() } else { table.copy() });
        let cut = |table: &tch::Tensor, shift| Vec::from_iter(views.iter().map(|&(start, len)| table.narrow(0, start + shift, len)));
        let mut own = cut(&table, 0);
        own.lerp_towards(&cut(&source, shift), 0.25).unwrap();
        for ((own, start), end) in own.iter().zip(cut(&before, 0)).zip(cut(&before, shift)) {
            prop_assert_eq!(values(own), values(&start.lerp(&end, 0.25)));
        }
    }
}
