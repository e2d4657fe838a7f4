//! Continuing a text, one token at a time.

use anyhow::{Result, bail, ensure};
use typetorch::prelude::*;

use super::{Cache, Llama, Tokens, Vocab};

/// How to choose a token. The default takes the most likely.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// What the logits are divided by. With 0, nothing is random.
    pub temperature: f64,
    /// Only the fewest tokens that have this much of the probability are drawn from.
    pub top_p: f64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_p: 1.0 }
    }
}

impl Sampling {
    fn choose<D: Device>(self, logits: &Tensor<shape![Batch, Vocab], f32, D>) -> Tokens<D> {
        if self.temperature == 0.0 {
            return logits.argmax_keepdim(Vocab).relabel();
        }
        let scores = (logits - logits.max_keepdim(Vocab)) / self.temperature.max(1e-30);
        let (chances, ids) = scores.softmax(Vocab).sort_descending(Vocab);
        let too_rare = (chances.cumsum(Vocab) - &chances).gt(self.top_p);
        let drawn = chances.masked_fill(&too_rare, 0.0).multinomial(Const::<1>, true);
        ids.take_along(Vocab, &drawn).relabel()
    }
}

/// The tokens that follow a prompt, each computed when it is asked for. [`Llama::generate`] makes it.
pub struct Generation<'a, D: Device, T: Float> {
    model: &'a Llama<D, T>,
    sampling: Sampling,
    caches: Vec<Cache<D, T>>,
    unread: Tokens<D>,
    remaining: usize,
}

impl<D: Device, T: Float> Llama<D, T> {
    /// The `count` tokens that follow `prompt`.
    pub fn generate(
        &self,
        prompt: &[u32],
        count: usize,
        sampling: Sampling,
    ) -> Result<Generation<'_, D, T>> {
        let (length, context) = (prompt.len(), self.config.max_position_embeddings);
        ensure!(length > 0, "the prompt is empty: give some text to continue");
        // The last new token is never read.
        let read = length.saturating_add(count.saturating_sub(1));
        ensure!(
            read <= context,
            "the model reads {context} tokens, so it cannot add {count} to a prompt of {length}"
        );
        self.expect_known(prompt)?;
        let (caches, unread) = (self.caches(read), self.batch(prompt, 1)?);
        Ok(Generation { model: self, sampling, caches, unread, remaining: count })
    }

    pub(super) fn expect_known(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&id| id as usize >= self.config.vocab_size) {
            Some(id) => bail!(
                "the text has token {id}, but the model knows only {}",
                self.config.vocab_size
            ),
            None => Ok(()),
        }
    }
}

impl<D: Device, T: Float> Iterator for Generation<'_, D, T> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        self.remaining = self.remaining.checked_sub(1)?;
        Some(inference_mode(|| {
            let states = self.model.forward(&self.unread, &mut self.caches)?;
            self.unread = self.sampling.choose(&self.model.next_logits(&states)?);
            Ok(self.unread.item() as u32)
        }))
    }
}
