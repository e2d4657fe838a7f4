//! PyTorch's results, which `reference.py` writes once a run, and ways to compare with them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch_tests::commands::{checkout, fresh, succeed};
use typetorch_tests::process;

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    // A test that runs in a process of its own reads what its parent wrote.
    let folder = std::env::current_exe().unwrap().with_extension("reference");
    if !process::is_alone() {
        std::fs::create_dir_all(&folder).unwrap();
        let python = std::env::var_os("TYPETORCH_PYTHON").expect("`make test` sets up Python");
        succeed(
            fresh(python).arg(checkout().join("tests/tests/training/reference.py")).arg(&folder),
        );
    }
    folder
});

/// Runs the calling test's `body` in a process of its own, where no other test draws random numbers.
pub fn alone(body: impl FnOnce()) {
    LazyLock::force(&FOLDER);
    process::alone(body);
}

pub fn file(name: &str) -> PathBuf {
    FOLDER.join(format!("{name}.safetensors"))
}

pub fn tensors(name: &str) -> HashMap<String, tch::Tensor> {
    tch::Tensor::read_safetensors(file(name)).unwrap().into_iter().collect()
}

/// One tensor of a file, on `device`.
pub fn input<S: Shape, T: DType, D: Device>(name: &str, key: &str, device: D) -> Tensor<S, T, D> {
    let tensor = tensors(name).remove(key).unwrap();
    Tensor::from_tch_on(tensor.to(device.to_any().into()), device).unwrap()
}

#[track_caller]
pub fn assert_close(found: &tch::Tensor, expected: &tch::Tensor, tolerance: f64, what: &str) {
    assert_eq!((found.size(), found.kind()), (expected.size(), expected.kind()), "{what}");
    let [found, expected] = [found, expected].map(|x| x.to(tch::Device::Cpu).to_kind(Kind::Double));
    assert!(found.allclose(&expected, tolerance, tolerance, false), "{what}:\n{found}\n{expected}");
}

/// Compares each parameter of `model` with the tensor of its name in a file.
#[track_caller]
pub fn assert_parameters(model: &impl Parameters, name: &str, tolerance: f64) {
    let (parameters, expected) = (model.named_parameters(), tensors(name));
    assert!(!parameters.is_empty());
    for (path, parameter) in parameters {
        assert_close(parameter.as_tch(), &expected[&path], tolerance, &format!("{name}: {path}"));
    }
}

/// The values of all parameters, for comparing exactly.
pub fn values(model: &impl Parameters) -> Vec<Vec<f64>> {
    model.named_parameters().iter().map(|(_, parameter)| parameter.cast::<f64>().to_vec()).collect()
}
