//! Greedy decoding.

use anyhow::{Result, bail, ensure};
use typetorch::prelude::*;

use super::{Cache, Gpt2, Seq, Vocab};

/// The most likely next token, again and again. [`Gpt2::greedy`] makes it.
pub struct Greedy<'a, D: Device, T: Float> {
    model: &'a Gpt2<D, T>,
    cache: Cache<D, T>,
    unread: Tensor<shape![Batch, Seq], i64, D>,
    remaining: usize,
}

impl<D: Device, T: Float> Gpt2<D, T> {
    /// The `count` tokens that follow `prompt`, each computed when it is asked for.
    pub fn greedy(&self, prompt: &[u32], count: usize) -> Result<Greedy<'_, D, T>> {
        let (length, context, known) = (prompt.len(), self.context(), self.vocabulary());
        ensure!(length > 0, "the prompt is empty: give some text to continue");
        ensure!(length <= context, "the prompt has {length} tokens, but the model reads {context}");
        // The last new token is never read.
        let room = context - length + 1;
        ensure!(
            count <= room,
            "the model reads {context} tokens, so it can add at most {room} to this prompt of \
             {length}, not {count}"
        );
        if let Some(id) = prompt.iter().find(|&&id| id as usize >= known) {
            bail!("the prompt has token {id}, but the model knows only {known} tokens");
        }
        let unread = self.batch(prompt)?;
        Ok(Greedy { model: self, cache: Cache::default(), unread, remaining: count })
    }
}

impl<D: Device, T: Float> Iterator for Greedy<'_, D, T> {
    type Item = u32;

    fn next(&mut self) -> Option<u32> {
        self.remaining = self.remaining.checked_sub(1)?;
        let logits = no_grad(|| self.model.forward(&self.unread, &mut self.cache));
        self.unread = logits.argmax_keepdim(Vocab).relabel();
        Some(self.unread.item() as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::super::Config;
    use super::*;

    fn tiny() -> Gpt2<Cpu> {
        let config = Config { n_layer: 1, n_positions: 4, vocab_size: 5, ..Config::default() };
        Gpt2::zeros(&config, Cpu).unwrap()
    }

    #[test]
    fn a_text_may_fill_the_context() {
        assert_eq!(tiny().greedy(&[1, 2], 3).unwrap().count(), 3);
        assert_eq!(tiny().greedy(&[1, 2, 3, 4], 0).unwrap().count(), 0);
    }

    #[test]
    fn a_request_that_cannot_be_met_is_refused_before_any_work() {
        let model = tiny();
        let refusal =
            |prompt: &[u32], count| model.greedy(prompt, count).err().unwrap().to_string();
        assert!(refusal(&[], 1).contains("the prompt is empty"));
        assert!(refusal(&[0; 5], 0).contains("has 5 tokens, but the model reads 4"));
        assert!(refusal(&[1, 2], usize::MAX).contains("at most 3"));
        assert!(refusal(&[5], 1).contains("token 5, but the model knows only 5"));
    }
}
