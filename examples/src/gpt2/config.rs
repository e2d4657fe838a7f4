//! A checkpoint's `config.json`.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

use super::model::{HEADS, INNER, WIDTH};

/// What may differ between checkpoints. A setting that the file lacks is the original GPT-2's.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct Config {
    /// The number of blocks.
    pub n_layer: usize,
    /// The most tokens that the model can read.
    pub n_positions: usize,
    /// How many tokens the model knows.
    pub vocab_size: usize,
    /// What layer normalisation adds to the variance.
    pub layer_norm_epsilon: f64,
    /// The token that ends a text.
    pub eos_token_id: Option<u32>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            n_layer: 12,
            n_positions: 1024,
            vocab_size: 50257,
            layer_norm_epsilon: 1e-5,
            eos_token_id: Some(50256),
        }
    }
}

impl Config {
    // Far above any published model of this width, and low enough to allocate.
    const MAX_LAYERS: usize = 96;
    const MAX_ROWS: usize = 1 << 20;

    /// Reads the text of a `config.json`, and refuses one that describes another network.
    pub fn parse(text: &str) -> Result<Self> {
        let file: Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        let fixed = [
            ("model_type", json!(["gpt2"])),
            ("n_embd", json!([WIDTH])),
            ("n_head", json!([HEADS])),
            ("n_inner", json!([INNER])),
            ("activation_function", json!(["gelu_new", "gelu_pytorch_tanh", "gelu_fast"])),
            ("scale_attn_weights", json!([true])),
            ("scale_attn_by_inverse_layer_idx", json!([false])),
            ("tie_word_embeddings", json!([true])),
        ];
        for (key, allowed) in fixed {
            let found = &file[key];
            if !found.is_null() && !allowed.as_array().is_some_and(|all| all.contains(found)) {
                bail!("`{key}` is {found}, but this example runs only GPT-2 with {}", allowed[0]);
            }
        }
        let config = Self::deserialize(file)?;
        for (key, found, most) in [
            ("n_layer", config.n_layer, Self::MAX_LAYERS),
            ("n_positions", config.n_positions, Self::MAX_ROWS),
            ("vocab_size", config.vocab_size, Self::MAX_ROWS),
        ] {
            ensure!(
                (1..=most).contains(&found),
                "`{key}` is {found}, but must be from 1 to {most}"
            );
        }
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::Config;

    #[test]
    fn missing_settings_are_the_original_models() {
        let config = Config::parse("\u{feff}{\"n_layer\": 6, \"n_inner\": null}").unwrap();
        assert_eq!((config.n_layer, config.vocab_size), (6, 50257));
    }

    #[test]
    fn another_network_is_refused_by_the_setting_that_differs() {
        for (text, expected) in [
            (r#"{"n_embd": 1024}"#, "`n_embd` is 1024, but this example runs only GPT-2 with 768"),
            (r#"{"model_type": "bert"}"#, "`model_type` is \"bert\""),
            (r#"{"n_layer": 1000000}"#, "`n_layer` is 1000000, but must be from 1 to 96"),
        ] {
            let message = Config::parse(text).unwrap_err().to_string();
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
