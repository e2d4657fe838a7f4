//! A checkpoint's `config.json`.

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use typetorch::Checkpoint;

use super::rope::{self, Scaling};

/// A Llama's sizes and settings. One that the file lacks has transformers' default.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub rope_theta: f32,
    pub(super) rope_scaling: Scaling,
    pub attention_bias: bool,
    pub attention_dropout: f64,
    pub mlp_bias: bool,
    pub tie_word_embeddings: bool,
    /// The tokens that end a text.
    pub eos_token_id: Vec<u32>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 32000,
            hidden_size: 4096,
            intermediate_size: 11008,
            num_hidden_layers: 32,
            num_attention_heads: 32,
            num_key_value_heads: None,
            head_dim: None,
            max_position_embeddings: 2048,
            rms_norm_eps: 1e-6,
            rope_theta: 1e4,
            rope_scaling: Scaling::Default,
            attention_bias: false,
            attention_dropout: 0.0,
            mlp_bias: false,
            tie_word_embeddings: false,
            eos_token_id: vec![2],
        }
    }
}

/// Far above any size of a published model.
const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1 << 12;

impl Config {
    /// Reads the text of a `config.json`, and refuses one that describes another network.
    pub fn parse(text: &str) -> Result<Self> {
        let mut file: Map<String, Value> =
            serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
        let is_endless = file.get("eos_token_id") == Some(&Value::Null);
        file.retain(|_, value| !value.is_null());
        gather_rope(&mut file)?;
        let honoured = [
            ("model_type", json!(["llama"])),
            ("hidden_act", json!(["silu", "swish"])),
            ("rope_interleaved", json!([false])),
            ("partial_rotary_factor", json!([1, 1.0])),
            ("is_causal", json!([true])),
            ("sliding_window", json!([null])),
            ("quantization_config", json!([null])),
        ];
        for (key, allowed) in honoured {
            if let Some(found) = file.get(key)
                && !allowed.as_array().is_some_and(|all| all.contains(found))
            {
                bail!(
                    "`{key}` is {found}, but this example runs only a plain Llama, with {}",
                    allowed[0]
                );
            }
        }
        if let Some(one @ Value::Number(_)) = file.get_mut("eos_token_id") {
            *one = json!([one]);
        }
        // One setting at a time, so that an error names it.
        for (key, value) in &file {
            Self::deserialize(json!({ key: value }))
                .with_context(|| format!("`{key}` is {value}"))?;
        }
        let mut config = Self::deserialize(Value::Object(file))?;
        config.eos_token_id.retain(|_| !is_endless);
        config.check().map(|()| config)
    }

    fn check(&self) -> Result<()> {
        let [heads, shared] = self.heads();
        for (key, found, most) in [
            ("vocab_size", self.vocab_size, MAX_SIZE),
            ("hidden_size", self.hidden_size, MAX_SIZE),
            ("intermediate_size", self.intermediate_size, MAX_SIZE),
            ("num_hidden_layers", self.num_hidden_layers, MAX_LAYERS),
            ("num_attention_heads", heads, MAX_LAYERS),
            ("num_key_value_heads", shared, heads),
            ("head_dim", self.head_dim(), MAX_LAYERS),
        ] {
            ensure!(
                (1..=most).contains(&found),
                "`{key}` is {found}, but must be from 1 to {most}"
            );
        }
        ensure!(
            heads % shared == 0,
            "`num_key_value_heads` is {shared}, which does not divide {heads} heads"
        );
        ensure!(
            self.head_dim().is_multiple_of(2),
            "`head_dim` is {}, but must be even",
            self.head_dim()
        );
        ensure!(self.rms_norm_eps >= 0.0, "`rms_norm_eps` is negative");
        ensure!(
            (0.0..=1.0).contains(&self.attention_dropout),
            "`attention_dropout` is not from 0 to 1"
        );
        ensure!(
            rope::frequencies(self).all(|frequency| frequency.is_finite() && frequency > 0.0),
            "`rope_theta` and `rope_scaling` give a frequency that is not a positive number"
        );
        Ok(())
    }

    /// How many heads the queries have, and how many the keys and values.
    pub fn heads(&self) -> [usize; 2] {
        [self.num_attention_heads, self.num_key_value_heads.unwrap_or(self.num_attention_heads)]
    }

    /// The width of a head.
    pub fn head_dim(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads.max(1))
    }

    /// Fails if the model would be far larger than `weights`, before anything is allocated for it.
    pub(super) fn expect_room_in(&self, weights: &Checkpoint<'_>) -> Result<()> {
        let rows = 3 * self.intermediate_size + 2 * self.heads()[0] * self.head_dim();
        let least =
            (self.vocab_size + self.num_hidden_layers * rows).saturating_mul(self.hidden_size);
        let stored = weights.shapes().map(|(_, shape)| shape.iter().product::<usize>());
        let stored = stored.fold(0, usize::saturating_add);
        ensure!(
            least / 2 <= stored,
            "config.json describes over {least} weights, and the checkpoint has {stored}"
        );
        Ok(())
    }
}

/// Brings the rotary settings, which transformers has spelt in three ways, to one form.
fn gather_rope(file: &mut Map<String, Value>) -> Result<()> {
    let mut rope = Map::new();
    for key in ["rope_parameters", "rope_scaling"] {
        match file.remove(key) {
            Some(Value::Object(settings)) => rope.extend(settings),
            Some(other) => bail!("`{key}` is {other}, which is no object"),
            None => {}
        }
    }
    for key in ["rope_theta", "partial_rotary_factor"] {
        file.extend(rope.remove_entry(key));
    }
    let kind = rope.remove("type").unwrap_or("default".into());
    rope.entry("rope_type").or_insert(kind);
    file.insert("rope_scaling".into(), rope.into());
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::Config;

    #[test]
    fn missing_settings_are_transformers_defaults() {
        let text =
            "\u{feff}{\"hidden_size\": 64, \"num_key_value_heads\": null, \"eos_token_id\": 7}";
        let config = Config::parse(text).unwrap();
        assert_eq!(
            (config.heads(), config.head_dim(), config.eos_token_id),
            ([32, 32], 2, vec![7])
        );
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_by_name() {
        for (text, expected) in [
            (r#"{"model_type": "mistral"}"#, "`model_type` is \"mistral\""),
            (r#"{"hidden_act": "gelu"}"#, "`hidden_act` is \"gelu\""),
            (r#"{"rope_scaling": {"type": "yarn", "factor": 2}}"#, "unknown variant `yarn`"),
            (r#"{"rope_parameters": {"partial_rotary_factor": 0.5}}"#, "`partial_rotary_factor`"),
            (r#"{"rope_scaling": {"type": "linear", "factor": 0}}"#, "`rope_scaling` give"),
            (r#"{"quantization_config": {"bits": 4}}"#, "`quantization_config`"),
            (r#"{"hidden_size": "wide"}"#, "`hidden_size` is \"wide\""),
            (r#"{"num_attention_heads": 0}"#, "`num_attention_heads` is 0"),
            (r#"{"num_key_value_heads": 5}"#, "does not divide 32 heads"),
            (r#"{"num_hidden_layers": 1000000}"#, "`num_hidden_layers` is 1000000"),
        ] {
            let message = format!("{:#}", Config::parse(text).unwrap_err());
            assert!(message.contains(expected), "{message}");
        }
    }
}
