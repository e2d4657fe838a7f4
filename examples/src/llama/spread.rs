//! Plans that leave room for a Llama's activations and caches.

use anyhow::Result;
use typetorch::prelude::*;

use super::model::PIECE;
use super::{Config, Llama};

impl Config {
    /// About how many bytes one layer's activations take for `rows` texts of this `length`, in `f32`.
    fn layer_bytes(&self, rows: usize, length: usize) -> u64 {
        let features = 14 * self.hidden_size + 4 * self.intermediate_size;
        (4 * rows * length) as u64 * (features + 2 * self.heads()[0] * length) as u64
    }

    /// The same for the logits of so many `positions`, and what is computed from them.
    fn logit_bytes(&self, positions: usize) -> u64 {
        (16 * positions) as u64 * self.vocab_size as u64
    }
}

impl<T: Float> Llama<AnyDevice, T> {
    /// Spreads the model within `budgets`, to add `count` tokens to a prompt of this `length`.
    pub fn spread_to_generate(
        &mut self,
        budgets: &Budgets,
        length: usize,
        count: usize,
    ) -> Result<Plan> {
        let config = &self.config;
        let [length, positions] =
            [length, length.saturating_add(count)].map(|x| x.min(config.max_position_embeddings));
        let width = T::KIND.map_or(4, |kind| kind.elt_size_in_bytes());
        let cache = 2 * positions * config.heads()[1] * config.head_dim() * width;
        let budgets = budgets
            .clone()
            .reserve(config.layer_bytes(1, length) + config.logit_bytes(3))
            .reserve_per_stage(cache as u64);
        let plan = Plan::for_inference(self, &budgets)?;
        plan.apply(self)?;
        Ok(plan)
    }

    /// The same to train on `rows` texts of this `length`. The stages keep their activations only if it
    /// `may_keep` them, and everything then fits on the devices.
    pub fn spread_to_train(
        &mut self,
        budgets: &Budgets,
        [rows, length]: [usize; 2],
        may_keep: bool,
    ) -> Result<Plan> {
        let (config, tokens) = (self.config.clone(), rows * length);
        let (layer, states) = (config.layer_bytes(rows, length), 4 * tokens * config.hidden_size);
        let plan = |model: &Self, logits, per_stage| {
            let reserve = 2 * layer + config.logit_bytes(logits);
            Plan::for_training(
                model,
                &budgets.clone().reserve(reserve).reserve_per_stage(per_stage),
            )
        };
        let is_resident = |plan: &Plan| plan.places().all(|(_, at)| matches!(at, Place::On(_)));
        let plan = match plan(self, tokens, layer).ok().filter(|x| may_keep && is_resident(x)) {
            Some(keeping) => keeping,
            None => {
                self.recompute_stages(true)?;
                plan(self, tokens.min(PIECE), states as u64)?
            }
        };
        plan.apply(self)?;
        Ok(plan)
    }
}
