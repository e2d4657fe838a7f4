//! A published checkpoint: its files, its tokenizer and its weights.

use std::io::Write;

use anyhow::{Context, Result};
use typetorch::prelude::*;

use super::{Config, Gpt2};
use crate::hub::Source;
use crate::text::Tokenizer;

/// A GPT-2 checkpoint of width 768, in the layout of Hugging Face's `transformers`.
pub struct Pretrained {
    source: Source,
    config: Config,
    tokenizer: Tokenizer,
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
    pub fn load<D: Device>(&self, device: D) -> Result<Gpt2<D>> {
        let mut model = Gpt2::zeros(&self.config, device)?;
        // Some checkpoints have a prefix, and some keep their causal masks beside the weights.
        self.source
            .weights()?
            .strip_prefix("transformer")
            .ignore("h.*.attn.bias")
            .ignore("h.*.attn.masked_bias")
            .load(&mut model)?;
        Ok(model)
    }

    /// The tokens of `text`.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenizer.encode(text)
    }

    /// Writes `prompt` and then, as they come, up to `count` tokens of its greedy continuation.
    pub fn complete<D: Device, T: Float>(
        &self,
        model: &Gpt2<D, T>,
        prompt: &str,
        count: usize,
        mut out: impl Write,
    ) -> Result<()> {
        let ids = self.encode(prompt)?;
        let tokens = model.greedy(&ids, count)?;
        out.write_all(prompt.as_bytes())?;
        let text = tokens.take_while(|&token| Some(token) != self.config.eos_token_id);
        self.tokenizer.write(ids, text.map(Ok), out)
    }
}
