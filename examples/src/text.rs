//! A published model's tokenizer.

use std::io::Write;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use tokenizers::{DecodeOptions, EncodeOptions};

use crate::hub::Source;

/// Turns text into tokens, and back.
pub struct Tokenizer(tokenizers::Tokenizer);

impl Tokenizer {
    /// The tokenizer that `source` has.
    pub fn open(source: &Source) -> Result<Self> {
        let tokenizer = tokenizers::from_str(&tokenizer_json(source)?);
        tokenizer.map(Self).map_err(|error| anyhow!("cannot use the tokenizer: {error}"))
    }

    /// The tokens of `text`.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encodings = self.0.encode(text, &EncodeOptions::default()).wait();
        let encodings = encodings.map_err(|error| anyhow!("cannot tokenize the text: {error}"))?;
        Ok(encodings.iter().flat_map(|encoding| encoding.ids()).copied().collect())
    }

    /// Writes the text of each of `tokens`, which follow `earlier`, as it comes.
    pub fn write(
        &self,
        earlier: Vec<u32>,
        tokens: impl Iterator<Item = Result<u32>>,
        mut out: impl Write,
    ) -> Result<()> {
        // A character may span tokens, so the decoder holds back an incomplete one.
        let mut decoder = self.0.decode_stream(earlier, DecodeOptions::default());
        out.flush()?;
        for token in tokens {
            let text =
                decoder.step(&[token?]).map_err(|error| anyhow!("cannot decode: {error}"))?;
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
