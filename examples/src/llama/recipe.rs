//! What decides a fine-tune's result, and the order in which it reads its text.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::Config;

/// The settings that a resumed run must have again.
#[derive(Args, Clone, Debug, Deserialize, Serialize)]
pub struct Recipe {
    /// The dtype of the arithmetic. The weights that train are in f32
    #[arg(long, default_value = "f32", ignore_case = true)]
    pub dtype: Precision,

    /// Trains only LoRA adapters of this rank, on the queries and the values
    #[arg(long, value_name = "RANK", allow_negative_numbers = true)]
    pub lora: Option<usize>,

    /// The rows of a step, over all replicas and ranks
    #[arg(long, value_name = "ROWS", default_value_t = 4, allow_negative_numbers = true)]
    pub batch: usize,

    /// The tokens of a row
    #[arg(long, value_name = "TOKENS", default_value_t = 64, allow_negative_numbers = true)]
    pub length: usize,

    /// The seed of the rows' order, the adapters and dropout
    #[arg(long, default_value_t = 0, allow_negative_numbers = true)]
    pub seed: u64,

    /// The highest learning rate [default: 3e-4 with --lora, else 2e-5]
    #[arg(long, allow_negative_numbers = true)]
    pub lr: Option<f64>,

    /// Dropout on the adapters' inputs, or without --lora on the attention's weights
    #[arg(long, value_name = "P", default_value_t = 0.0, allow_negative_numbers = true)]
    pub dropout: f64,
}

/// A dtype for arithmetic.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Precision {
    F32,
    Bf16,
    F16,
}

/// Far above what a step of any job has.
const MAX_TOKENS: usize = 1 << 26;

impl Recipe {
    /// The highest learning rate.
    pub fn rate(&self) -> f64 {
        self.lr.unwrap_or(if self.lora.is_some() { 3e-4 } else { 2e-5 })
    }

    /// What an adapter's result is scaled by, times its rank.
    pub fn alpha(&self) -> usize {
        self.lora.unwrap_or(0).saturating_mul(2)
    }

    /// Fails unless a model of this `config` can follow it on a text of so many `tokens`.
    pub fn check(&self, config: &Config, tokens: usize) -> Result<()> {
        let (length, context) = (self.length, config.max_position_embeddings);
        ensure!(
            (2..=context).contains(&length),
            "--length must be from 2 to {context}, not {length}"
        );
        let (batch, most) = (self.batch, MAX_TOKENS / length);
        ensure!((1..=most).contains(&batch), "--batch must be from 1 to {most}, not {batch}");
        ensure!(
            length <= tokens,
            "the text has {tokens} tokens, too few for a row of --length {length}"
        );
        ensure!((0.0..1.0).contains(&self.dropout), "--dropout must be from 0 to under 1");
        ensure!(self.rate() > 0.0 && self.rate().is_finite(), "--lr must be a number above 0");
        Ok(())
    }
}

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// How far a run has read its text, which is cut into rows that each epoch shuffles.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Reading {
    epoch: u64,
    unread: Vec<usize>,
}

impl Reading {
    /// The tokens of the next batch. Its order does not depend on what else draws random numbers.
    pub fn next(&mut self, text: &[u32], recipe: &Recipe) -> Vec<u32> {
        let mut batch = Vec::new();
        while batch.len() < recipe.batch * recipe.length {
            if let Some(row) = self.unread.pop() {
                batch.extend(&text[row * recipe.length..][..recipe.length]);
            } else {
                (self.epoch, self.unread) =
                    (self.epoch + 1, (0..text.len() / recipe.length).collect());
                self.unread.sort_by_cached_key(|row| hash((recipe.seed, self.epoch, row)));
            }
        }
        batch
    }

    pub fn fits(&self, text: &[u32], recipe: &Recipe) -> bool {
        self.unread.iter().all(|&row| row < text.len() / recipe.length)
    }
}
