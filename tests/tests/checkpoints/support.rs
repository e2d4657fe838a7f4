//! A model, and files written byte by byte.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::{Value, json};
use tempfile::TempDir;
use typetorch::prelude::*;

#[derive(ToDevice, Parameters)]
pub struct Layer<T: Float = f32> {
    pub weight: Parameter<S2<3, 2>, T>,
    pub bias: Parameter<S1<3>, T>,
}

#[derive(ToDevice, Parameters)]
pub struct Net<T: Float = f32> {
    pub layers: Vec<Layer<T>>,
    pub steps: Tensor<(), i64>,
}

impl<T: Float> Layer<T> {
    pub fn new(device: AnyDevice) -> Self {
        Self { weight: Parameter::normal(1.0, device), bias: Parameter::uniform(1.0, device) }
    }
}

impl<T: Float> Net<T> {
    pub fn new(device: AnyDevice) -> Self {
        let steps = Tensor::randint(0..1 << 40, device);
        Self { layers: vec![Layer::new(device), Layer::new(device)], steps }
    }
}

pub const HOST: AnyDevice = AnyDevice::Cpu(0);

pub fn net() -> Net {
    Net::new(HOST)
}

pub type Named = BTreeMap<String, tch::Tensor>;

/// Vectors under these keys.
pub fn named(vectors: &[(&str, &[f32])]) -> Named {
    vectors.iter().map(|&(key, values)| (key.into(), tch::Tensor::from_slice(values))).collect()
}

pub fn values(tensor: &tch::Tensor) -> Vec<f64> {
    tensor.detach().to_kind(tch::Kind::Double).flatten(0, -1).try_into().unwrap()
}

/// Every tensor's values, by path.
pub fn state(model: &impl Parameters) -> BTreeMap<String, Vec<f64>> {
    let parameters = model.named_parameters().into_iter().map(|(path, p)| (path, p.detach()));
    parameters.chain(model.named_buffers()).map(|(path, t)| (path, values(t.as_tch()))).collect()
}

/// A temporary folder.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn join(&self, name: &str) -> PathBuf {
        self.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.join(name), bytes).unwrap();
        self.join(name)
    }

    pub fn save(&self, model: &impl Parameters) -> PathBuf {
        let path = self.join("model.safetensors");
        model.save(&path).unwrap();
        path
    }

    pub fn names(&self) -> Vec<String> {
        let names = fs::read_dir(self.path()).unwrap().map(|entry| entry.unwrap().file_name());
        let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
        names.sort();
        names
    }
}

/// A file with this header and data, unpadded.
pub fn file(header: impl ToString, data: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

pub fn entry(dtype: &str, shape: &[u64], start: u64, end: u64) -> Value {
    json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]})
}

pub fn keys(path: &Path) -> Vec<String> {
    Checkpoint::open(path).unwrap().shapes().map(|(key, _)| key.to_owned()).collect()
}

/// The message of a load that must be refused, and must leave the model as it is.
#[track_caller]
pub fn refusal(model: &mut impl Parameters, path: impl AsRef<Path>) -> String {
    let before = state(model);
    let error = model.load(path).unwrap_err();
    assert_eq!(state(model), before);
    error.to_string()
}

#[track_caller]
pub fn says(message: impl ToString, part: &str) {
    let message = message.to_string();
    assert!(message.contains(part), "`{part}` is not in: {message}");
}

const CHILD: &str = "TYPETORCH_TEST_CHILD";

/// The path that [`child`] gave this process, if it is one.
pub fn child_path() -> Option<PathBuf> {
    env::var_os(CHILD).map(PathBuf::from)
}

/// A process that runs the current test again, after the shell commands `setup`.
pub fn child(path: &Path, setup: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{setup} exec \"$@\""), "sh"]).arg(env::current_exe().unwrap());
    command
        .args(["--exact", std::thread::current().name().unwrap(), "--nocapture"])
        .env(CHILD, path);
    command
}
