//! PyTorch's results, which `scripts/tensor_reference.py` writes, and the inputs that gave them.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;

use typetorch::prelude::*;
use typetorch::tch::Kind;

pub(crate) use crate::{HERE, Here};

/// Calls `$each!(arguments.. dtype)` for each dtype of a class.
macro_rules! for_dtypes {
    (Float, $each:ident!$arguments:tt) => {
        for_dtypes!([f16 bf16 f32 f64], $each!$arguments);
    };
    (Numeric, $each:ident!$arguments:tt) => {
        for_dtypes!([u8 i8 i16 i32 i64 f16 bf16 f32 f64], $each!$arguments);
    };
    (DType, $each:ident!$arguments:tt) => {
        for_dtypes!([bool u8 i8 i16 i32 i64 f16 bf16 f32 f64], $each!$arguments);
    };
    ([$($dtype:ident)*], $each:ident!$arguments:tt) => {
        $(for_dtypes!(@call $each $arguments $dtype);)*
    };
    (@call $each:ident ($($arguments:tt)*) $dtype:ident) => { $each!($($arguments)* $dtype) };
}

static EXPECTED: LazyLock<HashMap<&str, &str>> = LazyLock::new(|| {
    include_str!("expected.txt").lines().filter_map(|line| line.split_once(" | ")).collect()
});

pub fn name<T>() -> &'static str {
    std::any::type_name::<T>().rsplit("::").next().unwrap()
}

fn kind_named(name: &str) -> Kind {
    macro_rules! answer {
        ($dtype:ident) => {
            if name == stringify!($dtype) {
                return $dtype::KIND.unwrap();
            }
        };
    }
    for_dtypes!(DType, answer!());
    panic!("{name} is not a dtype")
}

fn elements(sizes: &[usize], kind: Kind, salt: i64) -> tch::Tensor {
    let values = (0..sizes.iter().product::<usize>() as i64).map(|i| {
        let step = (i * 7 + salt) % 11;
        match kind {
            Kind::Bool => (step % 2) as f64,
            Kind::Uint8 => step as f64,
            Kind::Int8 | Kind::Int16 | Kind::Int | Kind::Int64 => (step - 4) as f64,
            _ => (step - 4) as f64 * 0.75,
        }
    });
    let sizes: Vec<_> = sizes.iter().map(|&size| size as i64).collect();
    tch::Tensor::from_slice(&values.collect::<Vec<_>>()).to_kind(kind).reshape(sizes)
}

/// The script's `sample`.
pub fn sample_sized<S: Shape, T: Elem>(sizes: &[usize], salt: i64) -> Tensor<S, T, Here> {
    Tensor::from_tch(elements(sizes, <T as DType>::KIND.unwrap(), salt).to(HERE.into())).unwrap()
}

/// The script's `sample`, with the sizes in `S`.
pub fn sample<S: Shape, T: Elem>(salt: i64) -> Tensor<S, T, Here> {
    let sizes: Vec<_> = S::AXES.unwrap().iter().map(|axis| axis.size.unwrap()).collect();
    sample_sized(&sizes, salt)
}

/// Asserts that `found` is PyTorch's result for `case`, and that its type says so too.
#[track_caller]
pub fn agrees<S: Shape, T: DType, D: Device>(case: &str, found: &Tensor<S, T, D>) {
    assert_eq!(found.erase().device(), HERE.to_any(), "{case}");
    if let Err(lie) = found.narrow_type::<S, T, D>() {
        panic!("{case}: {lie}");
    }
    matches(case, found.as_tch());
}

#[track_caller]
fn matches(case: &str, found: &tch::Tensor) {
    let line = EXPECTED.get(case).unwrap_or_else(|| panic!("the script lacks {case:?}"));
    let [dtype, sizes, values] = line.split('|').map(str::trim).collect::<Vec<_>>()[..] else {
        panic!("PyTorch refuses {case:?}");
    };
    assert_eq!(
        (found.kind(), &*format!("{:?}", found.size())),
        (kind_named(dtype), sizes),
        "{case}"
    );
    let tolerance = match dtype {
        "bf16" => 1e-2,
        "f16" => 2e-3,
        _ => 1e-5,
    };
    let found = Vec::<f64>::try_from(found.detach().reshape(-1)).unwrap();
    for (expected, &actual) in values.split_whitespace().zip(&found) {
        let expected: f64 = expected.parse().unwrap();
        let close = match expected.is_finite() {
            true => (actual - expected).abs() <= tolerance * expected.abs().max(0.1),
            false => actual == expected || actual.is_nan() && expected.is_nan(),
        };
        assert!(close, "{case}: expected {values}, found {found:?}");
    }
}

/// Whether PyTorch raises an error for `case`.
pub fn is_refused(case: &str) -> bool {
    EXPECTED[case] == "refused"
}

/// The message that `body` panics with.
#[track_caller]
pub fn panic_of<R>(body: impl FnOnce() -> R) -> String {
    let payload = catch_unwind(AssertUnwindSafe(body)).err().expect("no panic");
    *payload.downcast().expect("a formatted message")
}
