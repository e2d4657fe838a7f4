//! A fine-tune's result as transformers and peft keep one, and the way back from peft's.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use typetorch::checkpoint::SaveOptions;
use typetorch::prelude::*;

use super::finetune::ADAPTERS;
use super::{Finetune, Llama, Pretrained};

/// The files that hold a result's weights.
pub const WEIGHTS: [&str; 3] =
    ["adapter_model.safetensors", "model.safetensors", "model.safetensors.index.json"];
pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";
const PEFT_PREFIX: &str = "base_model.model";

/// What a checkpoint may have beside its config and weights.
const COMPANIONS: [&str; 7] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
];

impl Finetune {
    /// Writes the adapters for `PeftModel.from_pretrained`, or else the model for transformers. Every rank
    /// must call it.
    pub fn export(&self, base: &Pretrained, folder: &Path) -> Result<()> {
        let world = World::join()?;
        let write = |name: &str, text: String| {
            let written = (world.rank() == 0).then(|| fs::write(folder.join(name), text));
            written.unwrap_or(Ok(())).with_context(|| format!("cannot write {name}"))
        };
        if let Some(rank) = self.recipe.lora {
            let options = SaveOptions::new().only(ADAPTERS).add_prefix(PEFT_PREFIX);
            world.save_with(self.model(), folder.join(WEIGHTS[0]), &options)?;
            let config = json!({
                "peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base.name,
                "r": rank, "lora_alpha": self.recipe.alpha(), "lora_dropout": self.recipe.dropout,
                "target_modules": ["q_proj", "v_proj"],
            });
            return write(ADAPTER_CONFIG, format!("{config:#}\n"));
        }
        // One file beside the index of an earlier result would leave readers two to choose from.
        let in_shards = self.is_sharded() || folder.join(WEIGHTS[2]).exists();
        world
            .save(self.model(), if in_shards { folder.into() } else { folder.join(WEIGHTS[1]) })?;
        // Under the base's dtype, transformers would round away what was learnt.
        let mut config: Value =
            base.source.read("config.json")?.trim_start_matches('\u{feff}').parse()?;
        (config["dtype"], config["torch_dtype"]) = ("float32".into(), "float32".into());
        write("config.json", format!("{config:#}\n"))?;
        let present =
            COMPANIONS.iter().filter_map(|name| Some((name, base.source.read(name).ok()?)));
        present.into_iter().try_for_each(|(name, text)| write(name, text))
    }
}

/// peft's `adapter_config.json`.
#[derive(Deserialize)]
pub(super) struct AdapterConfig {
    pub base_model_name_or_path: String,
    r: usize,
    lora_alpha: f64,
    #[serde(flatten)]
    others: serde_json::Map<String, Value>,
}

impl AdapterConfig {
    /// Gives `model` the adapters in `folder`.
    pub fn add_to<D: Device + 'static, T: Float>(
        &self,
        folder: &Path,
        model: &mut Llama<D, T>,
    ) -> Result<()> {
        // Any other variant of LoRA has keys that the load refuses.
        for key in ["use_rslora", "alpha_pattern", "alora_invocation_tokens", "layer_replication"] {
            let found = self.others.get(key).unwrap_or(&Value::Null);
            let is_off = [json!(null), json!(false), json!({})].contains(found);
            ensure!(is_off, "`{key}` is {found}, but this example runs only plain LoRA adapters");
        }
        model.add_adapters(self.r, self.lora_alpha, 0.0)?;
        let adapters = Checkpoint::open(folder.join(WEIGHTS[0]))?.strip_prefix(PEFT_PREFIX);
        adapters.load(&mut model.part_mut(ADAPTERS)?)?;
        Ok(())
    }
}
