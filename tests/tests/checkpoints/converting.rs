//! Files whose dtypes or shapes are not quite the model's.

use serde_json::json;
use typetorch::interop::{copy_from_var_store, to_var_store};
use typetorch::nn::BatchNorm2d;
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::devices_but_mps;

use crate::support::*;

/// A file with one tensor, under the key `0`.
fn one(folder: &Folder, dtype: &str, shape: &[u64], data: &[u8]) -> std::path::PathBuf {
    folder.write("one", file(json!({"0": entry(dtype, shape, 0, data.len() as u64)}), data))
}

fn zeros(shape: &[i64], kind: Kind) -> [tch::Tensor; 1] {
    [tch::Tensor::zeros(shape, (kind, tch::Device::Cpu))]
}

#[test]
fn integers_load_into_any_integer_dtype_that_holds_them() {
    let folder = Folder::new();
    let path = one(&folder, "U32", &[2], [7, u32::MAX].map(u32::to_le_bytes).as_flattened());
    for device in devices_but_mps() {
        let mut model = [Tensor::<S1<2>, i64>::zeros(device)];
        model.load(&path).unwrap();
        assert_eq!(model[0].to_array(), [7, 4_294_967_295]);
    }
    let any: Tensor = Checkpoint::open(&path).unwrap().tensor("0", HOST).unwrap();
    assert_eq!((any.dtype(), values(any.as_tch())), (Kind::Int64, vec![7.0, 4_294_967_295.0]));
    says(refusal(&mut zeros(&[2], Kind::Int), &path), "U32 in the file, whose value 4294967295");

    let cases = [
        ("U16", &65_535_u16.to_le_bytes()[..], Kind::Int, Ok(65_535.0)),
        ("U32", &200_u32.to_le_bytes(), Kind::Uint8, Ok(200.0)),
        ("U64", &5_u64.to_le_bytes(), Kind::Int8, Ok(5.0)),
        ("I32", &(-3_i32).to_le_bytes(), Kind::Int64, Ok(-3.0)),
        ("U64", &u64::MAX.to_le_bytes(), Kind::Int64, Err("value 18446744073709551615")),
        ("I64", &(-1_i64).to_le_bytes(), Kind::Uint8, Err("value -1 does not fit u8")),
    ];
    for (dtype, data, kind, expected) in cases {
        let (path, mut model) = (one(&folder, dtype, &[1], data), zeros(&[1], kind));
        match expected {
            Ok(value) => assert_eq!(model.load(path).map(|()| values(&model[0])), Ok(vec![value])),
            Err(cause) => says(refusal(&mut model, path), cause),
        }
    }
    zeros(&[0], Kind::Int64).load(one(&folder, "U32", &[0], &[])).unwrap();
}

#[test]
fn a_counter_loads_from_a_vector_of_one_and_from_a_whole_float() {
    let folder = Folder::new();
    let half = f16::from_f32(12.0).to_le_bytes();
    let cases: [(_, &[u64], &[u8]); 3] =
        [("I64", &[1], &12_i64.to_le_bytes()), ("F16", &[], &half), ("F16", &[1], &half)];
    for (dtype, shape, data) in cases {
        let (path, mut model) =
            (one(&folder, dtype, shape, data), [Tensor::<(), i64, _>::zeros(Cpu)]);
        model.load(&path).unwrap();
        let alone: Tensor<(), i64, Cpu> = Checkpoint::open(path).unwrap().tensor("0", Cpu).unwrap();
        assert_eq!((model[0].item(), model[0].dim(), alone.item()), (12, 0, 12));
    }
    let infinite = one(&folder, "F16", &[], &f16::INFINITY.to_le_bytes());
    says(refusal(&mut zeros(&[], Kind::Int64), infinite), "value inf does not fit i64");
}

#[test]
fn a_finite_value_that_would_overflow_is_refused_and_nothing_changes() {
    let (folder, mut source) = (Folder::new(), BatchNorm2d::<2, Cpu>::new(Cpu));
    source.running_mean += 1.0;
    source.running_var = Tensor::from_array([1.0, 1e5], Cpu);
    let (path, mut half) = (folder.save(&source), BatchNorm2d::<2, Cpu, f16>::new(Cpu));
    says(
        refusal(&mut half, &path),
        "running_var: dtype f16 in the model, f32 in the file, whose value 100000.0",
    );
    let alone = Checkpoint::open(&path).unwrap().tensor::<S1<2>, f16, _>("running_var", Cpu);
    says(alone.unwrap_err(), "`running_var`");
    let copied = copy_from_var_store(&mut half, &to_var_store(&source, Cpu).unwrap());
    assert_eq!(copied.unwrap_err().path(), Some("running_var"));
    assert_eq!(half.running_mean.to_array(), [f16::ZERO; 2]);

    // PyTorch rounds 65519 to f16's 65504, and makes infinities of the three that are refused.
    let load = |stored: &[f64], from, to| {
        let mut model = zeros(&[stored.len() as i64], to);
        let path = folder.save(&[tch::Tensor::from_slice(stored).to_kind(from)]);
        model.load(path).map(|()| values(&model[0]))
    };
    let masks = load(&[65519.0, f64::NEG_INFINITY], Kind::Float, Kind::Half);
    assert_eq!(masks, Ok(vec![65504.0, f64::NEG_INFINITY]));
    says(load(&[f64::NAN, -1e5], Kind::BFloat16, Kind::Half).unwrap_err(), "overflow");
    says(load(&[f32::MIN.into()], Kind::Float, Kind::BFloat16).unwrap_err(), "overflow");
    says(load(&[1e300], Kind::Double, Kind::Float).unwrap_err(), "overflow");
}
