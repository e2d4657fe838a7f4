//! The model and the text that the benchmarks of the llama example use.

use std::{fs, path::Path};

use anyhow::Result;
use typetorch::prelude::*;
use typetorch_examples::llama::{Config, Llama};

/// What the peer gives on `device`.
pub fn describe(device: AnyDevice) -> String {
    let model =
        if device.is_cpu() { "SmolLM2-135M" } else { "random weights of Llama 3.2 1B's sizes" };
    format!("{model} on {device}")
}

/// The same tokens as the peer's.
pub fn tokens(length: usize) -> Vec<u32> {
    (0..length as u32).map(|position| (position * 7919 + 11) % 49152).collect()
}

/// The model in the folder that the peer names.
pub fn load<T: Float>(folder: &Path, device: AnyDevice) -> Result<Llama<AnyDevice, T>> {
    let config = Config::parse(&fs::read_to_string(folder.join("config.json"))?)?;
    Llama::load(&config, Checkpoint::open(folder)?, device)
}
