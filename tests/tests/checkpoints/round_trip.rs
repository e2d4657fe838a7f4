//! What is saved comes back.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;

use proptest::prelude::*;
use serde_json::json;
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::{devices_but_mps, seeded};

use crate::support::*;

#[test]
fn a_model_loads_on_every_device_from_every_device_and_still_trains() {
    let folder = Folder::new();
    for (from, to) in devices_but_mps()
        .into_iter()
        .flat_map(|a| devices_but_mps().into_iter().map(move |b| (a, b)))
    {
        let (source, mut target) = (Net::<f32>::new(from), Net::<f32>::new(to));
        target.freeze("layers.1").unwrap();
        target.load(folder.save(&source)).unwrap();
        assert_eq!(state(&target), state(&source));
        assert_eq!((target.device().unwrap(), target.trainable_count()), (Some(to), 9));
        target.layers[0].bias.as_tch().sum(None).backward();
        assert!(target.layers[0].bias.grad().is_some());
    }
}

#[test]
fn floats_load_into_the_models_dtype_and_nothing_else_converts() {
    let (folder, floats) = (Folder::new(), [Kind::Half, Kind::BFloat16, Kind::Float, Kind::Double]);
    for from in floats.into_iter().chain([Kind::Float8e4m3fn, Kind::Float8e5m2]) {
        let source = tch::Tensor::randn([70_001], tch::kind::DOUBLE_CPU).to_kind(from);
        let path = folder.save(&[source.shallow_clone()]);
        for (to, device) in floats.into_iter().zip(devices_but_mps().into_iter().rev().cycle()) {
            let mut target = [tch::Tensor::zeros([70_001], (to, device.into()))];
            target.load(&path).unwrap();
            assert!(target[0].kind() == to && values(&target[0]) == values(&source.to_kind(to)));
        }
    }
    let path = folder.save(&[tch::Tensor::from(1_i32), tch::Tensor::from(1.5_f32)]);
    let message = refusal(&mut [tch::Tensor::from(0.0_f32), tch::Tensor::from(0_i64)], path);
    says(&message, "0: dtype f32 in the model, i32 in the file");
    says(&message, "1: dtype i64 in the model, f32 in the file");
}

#[test]
fn many_small_tensors_load_around_large_and_ignored_ones() {
    let size = |i: i64| if i % 97 == 0 { 40_000 } else { i * 37 % 2100 };
    let new = || {
        (0..300).map(|i| tch::Tensor::randn([size(i)], tch::kind::FLOAT_CPU)).collect::<Vec<_>>()
    };
    let (folder, source, mut target) = (Folder::new(), new(), new());
    Checkpoint::open(folder.save(&source)).unwrap().keep("*50").load(&mut target).unwrap();
    assert!((0..300).all(|i| target[i].equal(&source[i]) == (i % 100 != 50)));
}

#[test]
fn data_loads_from_any_alignment() {
    let data = [&[7][..], &1.5_f64.to_le_bytes(), &(-2.0_f32).to_le_bytes()].concat();
    let header = json!({"0": entry("U8", &[], 0, 1), "1": entry("F64", &[], 1, 9), "2": entry("F32", &[], 9, 13)});
    for padding in 0..8 {
        let folder = Folder::new();
        let path = folder.write("odd", file(format!("{header}{}", " ".repeat(padding)), &data));
        let mut model =
            [Kind::Uint8, Kind::Float, Kind::Float].map(|kind| tch::Tensor::from(0).to_kind(kind));
        model.load(path).unwrap();
        assert_eq!(model.each_ref().map(values), [[7.0], [1.5], [-2.0]]);
    }
}

#[test]
fn transient_fields_are_neither_saved_nor_loaded() {
    #[derive(Parameters)]
    struct Attention {
        scale: tch::Tensor,
        #[typetorch(transient)]
        cache: RefCell<Vec<tch::Tensor>>,
    }
    let new = |n: i64| Attention { scale: n.into(), cache: vec![tch::Tensor::from(n)].into() };
    let (folder, mut model) = (Folder::new(), new(2));
    let path = folder.save(&new(1));
    assert_eq!(keys(&path), ["scale"]);
    model.load(path).unwrap();
    assert_eq!([values(&model.scale), values(&model.cache.borrow()[0])], [[1.0], [2.0]]);
    let foreign = folder.save(&named(&[("cache.0", &[1.0])]));
    says(refusal(&mut model, foreign), "cache.0 (the model's is transient)");
}

#[test]
fn two_tensors_on_one_path_are_an_error() {
    let (folder, inner) = (Folder::new(), |key| named(&[(key, &[1.0])]));
    let mut model =
        BTreeMap::from([("a".to_owned(), inner("b.c")), ("a.b".to_owned(), inner("c"))]);
    says(model.save(folder.join("never")).unwrap_err(), "`a.b.c`: two tensors have this path");
    says(refusal(&mut model, folder.save(&inner("a.b.c"))), "`a.b.c`: two tensors have this path");
}

#[test]
fn what_the_format_cannot_hold_is_named() {
    let (folder, ones) = (Folder::new(), || tch::Tensor::ones([2], tch::kind::FLOAT_CPU));
    let path = folder.join("never");
    says(
        [ones().to_sparse_sparse_dim(1)].save(&path).unwrap_err(),
        "`0`: safetensors holds only dense",
    );
    says(
        [ones().to_kind(Kind::ComplexDouble)].save(&path).unwrap_err(),
        "`0`: safetensors has no dtype",
    );
    says(named(&[("__metadata__", &[1.0])]).save(&path).unwrap_err(), "reserves this key");
    assert!(folder.names().is_empty());
}

#[test]
fn a_large_transposed_tensor_is_saved_in_row_major_order() {
    let (folder, size) = (Folder::new(), 2100);
    let source = tch::Tensor::arange(size * size, tch::kind::FLOAT_CPU)
        .view([1, size, size])
        .transpose(1, 2);
    let mut target = [tch::Tensor::zeros([1, size, size], tch::kind::FLOAT_CPU)];
    target.load(folder.save(&[source.shallow_clone()])).unwrap();
    assert!(target[0].equal(&source));
}

#[test]
fn a_graph_from_before_a_load_fails_loudly() {
    let (folder, mut model) = (Folder::new(), net());
    let loss = model.layers[0].weight.as_tch().square().sum(None);
    model.load(folder.save(&net())).unwrap();
    says(loss.f_backward().unwrap_err(), "modified by an inplace operation");
}

const KINDS: [Kind; 10] = {
    use Kind::*;
    [Bool, Uint8, Int8, Int16, Int, Int64, Half, BFloat16, Float, Double]
};

/// Random elements: dense, with reversed strides or with gaps.
fn tensor(shape: &[i64], kind: Kind, layout: u8) -> tch::Tensor {
    let random = |shape: &[i64]| tch::Tensor::randint(3, shape, tch::kind::INT64_CPU).to_kind(kind);
    match layout {
        0 => random(shape),
        1 => {
            let reversed: Vec<_> = shape.iter().rev().copied().collect();
            random(&reversed).permute((0..shape.len() as i64).rev().collect::<Vec<_>>())
        }
        _ => random(&[shape, &[2]].concat()).select(-1, 1),
    }
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn any_keys_shapes_dtypes_and_strides_come_back_and_save_to_the_same_bytes(
        leaves in prop::collection::btree_map(
            any::<String>(),
            (prop::collection::vec(0..5_i64, 0..4), 0..KINDS.len(), [0..3_u8, 0..3_u8]),
            0..8,
        ),
    ) {
        let [source, mut target] = [0, 1].map(|side| -> Named {
            let leaves = leaves.iter();
            leaves.map(|(key, (shape, kind, layouts))| (key.clone(), tensor(shape, KINDS[*kind], layouts[side]))).collect()
        });
        let folder = Folder::new();
        let path = folder.save(&source);
        let bytes = fs::read(&path).unwrap();
        target.load(&path).unwrap();
        prop_assert_eq!(state(&target), state(&source));
        prop_assert_eq!(fs::read(folder.save(&target)).unwrap(), bytes);
    }
}
