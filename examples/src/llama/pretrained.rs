//! A published checkpoint: its files, its tokenizer and its weights.

use anyhow::{Context, Result};
use typetorch::prelude::*;

use super::{Config, Llama};
use crate::hub::Source;
use crate::text::Tokenizer;

/// A Llama checkpoint in the layout of Hugging Face's `transformers`.
pub struct Pretrained {
    /// Where its files are.
    pub source: Source,
    /// Its sizes.
    pub config: Config,
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
}

impl Pretrained {
    /// Opens a folder, or else a repository on the Hugging Face Hub, whose files are cached.
    pub fn open(name: &str) -> Result<Self> {
        let source = Source::new(name)?;
        let config = Config::parse(&source.read("config.json")?)
            .with_context(|| format!("cannot use the config.json of {name}"))?;
        Ok(Self { tokenizer: Tokenizer::open(&source)?, source, config })
    }

    /// The model with its weights, on `device`.
    pub fn load<D: Device, T: Float>(&self, device: D) -> Result<Llama<D, T>> {
        // A constructor would panic on a device that is missing.
        Tensor::<(), T, D>::try_zeros([], device).map(drop)?;
        Llama::load(&self.config, self.source.weights()?, device)
    }
}
