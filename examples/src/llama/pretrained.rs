//! A published checkpoint: its files, its tokenizer and its weights.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use typetorch::prelude::*;

use super::export::{ADAPTER_CONFIG, AdapterConfig};
use super::{AnyLlama, Config, Llama, Precision, Recipe};
use crate::hub::Source;
use crate::text::Tokenizer;

/// A Llama checkpoint in the layout of Hugging Face's `transformers`.
pub struct Pretrained {
    /// Its repository, or the full path of its folder.
    pub name: String,
    /// Where its files are.
    pub source: Source,
    /// Its sizes.
    pub config: Config,
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
    adapters: Option<(PathBuf, AdapterConfig)>,
}

impl Pretrained {
    /// Opens a folder, or else a repository on the Hugging Face Hub, whose files are cached. A folder of
    /// peft's stands for its base with its adapters.
    pub fn open(name: &str) -> Result<Self> {
        if !Path::new(name).join(ADAPTER_CONFIG).is_file() {
            return Self::open_base(name);
        }
        let config: AdapterConfig = serde_json::from_str(&Source::new(name)?.read(ADAPTER_CONFIG)?)
            .with_context(|| format!("cannot use the {ADAPTER_CONFIG} of {name}"))?;
        let base = Self::open_base(&config.base_model_name_or_path)?;
        Ok(Self { adapters: Some((name.into(), config)), ..base })
    }

    fn open_base(name: &str) -> Result<Self> {
        let source = Source::new(name)?;
        let config = Config::parse(&source.read("config.json")?)
            .with_context(|| format!("cannot use the config.json of {name}"))?;
        let name = std::fs::canonicalize(name)
            .map_or(name.trim().into(), |path| path.display().to_string());
        Ok(Self { name, tokenizer: Tokenizer::open(&source)?, source, config, adapters: None })
    }

    /// Whether it came from a folder of peft's.
    pub fn has_adapters(&self) -> bool {
        self.adapters.is_some()
    }

    /// The model with its weights, on `device`.
    pub fn load<D: Device + 'static, T: Float>(&self, device: D) -> Result<Llama<D, T>> {
        // A constructor would panic on a device that is missing.
        Tensor::<(), T, D>::try_zeros([], device).map(drop)?;
        let mut model = Llama::load(&self.config, self.source.weights()?, device)?;
        self.adapters.iter().try_for_each(|(folder, config)| config.add_to(folder, &mut model))?;
        Ok(model)
    }

    /// The same for a fine-tune. Weights that will be frozen are rounded once, and not at every step.
    pub fn load_for(&self, recipe: &Recipe, device: AnyDevice) -> Result<AnyLlama> {
        Ok(match recipe.lora.map_or(Precision::F32, |_| recipe.dtype) {
            Precision::F32 => self.load::<_, f32>(device)?.erase_dtypes(),
            Precision::Bf16 => self.load::<_, bf16>(device)?.erase_dtypes(),
            Precision::F16 => self.load::<_, f16>(device)?.erase_dtypes(),
        })
    }
}
