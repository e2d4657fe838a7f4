//! A published checkpoint: its files, its tokenizer and its weights.

use std::io::Write;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use tokenizers::{DecodeOptions, EncodeOptions, Tokenizer};
use typetorch::Checkpoint;
use typetorch::prelude::*;

use super::{Config, Gpt2};
use crate::hub::{Source, byte_bar};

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
        let tokenizer = tokenizers::from_str(&tokenizer_json(&source)?)
            .map_err(|error| anyhow!("cannot use the tokenizer of {name}: {error}"))?;
        Ok(Self { source, config, tokenizer })
    }

    /// The model with its weights, on `device`.
    pub fn load<D: Device>(&self, device: D) -> Result<Gpt2<D>> {
        let mut model = Gpt2::zeros(&self.config, device)?;
        let path = self.source.file("model.safetensors")?;
        let bar = byte_bar("loading");
        // Some checkpoints have a prefix, and some keep their causal masks beside the weights.
        Checkpoint::open(path)?
            .strip_prefix("transformer")
            .ignore("h.*.attn.bias")
            .ignore("h.*.attn.masked_bias")
            .progress(|read, total| {
                bar.set_length(total);
                bar.set_position(read);
            })
            .load(&mut model)?;
        Ok(model)
    }

    /// The tokens of `text`.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encodings = self.tokenizer.encode(text, &EncodeOptions::default()).wait();
        let encodings = encodings.map_err(|error| anyhow!("cannot tokenize the text: {error}"))?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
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
        // A character may span tokens, so the decoder holds back an incomplete one.
        let mut decoder = self.tokenizer.decode_stream(ids, DecodeOptions::default());
        out.write_all(prompt.as_bytes())?;
        for token in tokens.take_while(|&token| Some(token) != self.config.eos_token_id) {
            let text = decoder.step(&[token]).map_err(|error| anyhow!("cannot decode: {error}"))?;
            out.write_all(text.unwrap_or_default().as_bytes())?;
            out.flush()?;
        }
        Ok(())
    }
}

/// The text of `tokenizer.json`, which an older checkpoint has as a vocabulary and merges.
fn tokenizer_json(source: &Source) -> Result<String> {
    source.read("tokenizer.json").or_else(|missing| {
        let (Ok(vocab), Ok(merges)) = (source.read("vocab.json"), source.read("merges.txt")) else {
            return Err(missing);
        };
        let vocab: Value = serde_json::from_str(&vocab).context("cannot use vocab.json")?;
        let merges =
            merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version"));
        let end = "<|endoftext|>";
        let special = vocab[end].as_u64().map(|id| {
            json!({"id": id, "content": end, "special": true, "normalized": false,
                       "single_word": false, "lstrip": false, "rstrip": false})
        });
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
        let tokenizer = json!({
            "version": "1.0",
            "added_tokens": Vec::from_iter(special),
            "pre_tokenizer": bytes,
            "decoder": bytes,
            "model": {"type": "BPE", "vocab": vocab, "merges": Vec::from_iter(merges)},
        });
        Ok(tokenizer.to_string())
    })
}
