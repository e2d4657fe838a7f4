//! A published checkpoint: its config, its weights and the names of its classes.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use typetorch::Checkpoint;
use typetorch::prelude::*;

use super::preprocess::Preprocessing;
use super::{Images, ResNet18};
use crate::hub::{Source, byte_bar};

/// timm keeps ImageNet's class names in its Python package. This repository's config has them.
const IMAGENET_NAMES: &str = "microsoft/resnet-50";

/// ImageNet-1k's number of classes.
const IMAGENET_CLASSES: usize = 1000;

/// A ResNet-18 checkpoint in timm's layout.
pub struct Pretrained {
    source: Source,
    config: Config,
}

#[derive(Deserialize)]
struct Config {
    architecture: String,
    num_classes: u16,
    label_names: Option<Vec<String>>,
    pretrained_cfg: Preprocessing,
}

impl Pretrained {
    /// Opens a folder, or else a repository on the Hugging Face Hub, whose files are cached.
    pub fn open(name: &str) -> Result<Self> {
        let source = Source::new(name)?;
        let text = source.read("config.json")?;
        let parse = || {
            let config: Config = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
            ensure!(
                config.architecture == "resnet18",
                "it describes a {:?}, not a resnet18",
                config.architecture
            );
            config.pretrained_cfg.check()?;
            Ok(config)
        };
        let config = parse().with_context(|| format!("cannot use the config.json of {name}"))?;
        Ok(Self { source, config })
    }

    /// The model with its weights, on `device` and ready to evaluate. Every key must be used.
    pub fn load<D: Device>(&self, device: D) -> Result<ResNet18<D>> {
        let checkpoint = Checkpoint::open(self.source.file("model.safetensors")?)?;
        // Constructors panic on a device that is absent, so ask first.
        drop(Tensor::<(), f32, D>::try_zeros([], device)?);
        let bar = byte_bar("loading");
        let checkpoint = checkpoint.progress(|read, total| {
            bar.set_length(total);
            bar.set_position(read);
        });
        let mut model =
            checkpoint.build(|| ResNet18::new(self.config.num_classes.into(), device))?;
        model.eval();
        Ok(model)
    }

    /// A PNG or JPEG file as the model's input.
    pub fn image(&self, path: &Path) -> Result<Images<Batch, 3, f32, Cpu>> {
        let image = self.config.pretrained_cfg.apply(path);
        image.with_context(|| format!("cannot use {} as a PNG or JPEG image", path.display()))
    }

    /// The classes' names, from the config or, for an ImageNet model on the Hub, from there.
    /// It is empty if there are none.
    pub fn class_names(&self) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Labels {
            id2label: BTreeMap<usize, String>,
        }
        let is_imagenet = usize::from(self.config.num_classes) == IMAGENET_CLASSES;
        Ok(match (&self.config.label_names, &self.source) {
            (Some(names), _) => names.clone(),
            (None, Source::Hub(_)) if is_imagenet => {
                let text = Source::new(IMAGENET_NAMES)?.read("config.json")?;
                serde_json::from_str::<Labels>(&text)?.id2label.into_values().collect()
            }
            (None, _) => Vec::new(),
        })
    }
}
