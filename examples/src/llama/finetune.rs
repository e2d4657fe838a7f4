//! A fine-tune, on any devices and in any number of processes.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde_json::{Map, Value, json};
use typetorch::checkpoint::SaveOptions;
use typetorch::nn::Dropout;
use typetorch::optim::{AdamW, LossScaler, Schedule};
use typetorch::prelude::*;

use super::recipe::{Reading, hash};
use super::runner::Runner;
use super::{Hardware, Llama, Precision, Recipe};

/// A Llama whose devices and dtype are chosen at run time.
pub type AnyLlama = Llama<AnyDevice, AnyDType>;

/// The pattern of the adapters' weights.
pub(super) const ADAPTERS: &str = "**.lora_*";

/// A fine-tune under way.
pub struct Finetune {
    runner: Runner,
    state: State,
    pub(super) recipe: Recipe,
    is_sharded: bool,
    schedule: Schedule,
    text: Vec<u32>,
}

/// With the weights that train, all that a run needs to go on.
#[derive(Parameters)]
struct State {
    optimizer: AdamW,
    scaler: LossScaler,
    random: RngState,
    #[typetorch(stored)]
    step: usize,
    #[typetorch(stored)]
    reading: Reading,
}

impl Finetune {
    /// A run of `steps` on the tokens of `text`. A `model` that takes adapters may be in the recipe's dtype.
    pub fn new(
        mut model: AnyLlama,
        text: Vec<u32>,
        recipe: &Recipe,
        steps: usize,
        hardware: Hardware<'_>,
        recompute: bool,
    ) -> Result<Self> {
        recipe.check(&model.config, text.len())?;
        model.expect_known(&text)?;
        manual_seed(recipe.seed);
        let dropout = if recipe.lora.is_some() { 0.0 } else { recipe.dropout };
        model.visit_modules(|_, layer: &mut Dropout| {
            *layer = Dropout::new(dropout);
            Ok(())
        })?;
        match (recipe.lora, recipe.dtype) {
            (Some(rank), _) => model.add_adapters(rank, recipe.alpha() as f64, recipe.dropout)?,
            (None, Precision::Bf16) => model.set_stage_arithmetic::<bf16>()?,
            (None, Precision::F16) => model.set_stage_arithmetic::<f16>()?,
            (None, Precision::F32) => {}
        }
        let is_sharded = matches!(hardware, Hardware::Sharded(_));
        let runner = Runner::new(model, hardware, [recipe.batch, recipe.length], recompute)?;
        let trained = runner.model().part(trained(recipe))?;
        let state = State {
            optimizer: AdamW::builder(recipe.rate()).weight_decay(0.0).build(&trained)?,
            scaler: LossScaler::new().enabled(recipe.dtype == Precision::F16),
            random: RngState,
            step: 0,
            reading: Reading::default(),
        };
        let warm_up = steps / 10;
        let schedule = Schedule::cosine(recipe.rate(), 0.0, steps - warm_up).after_warm_up(warm_up);
        Ok(Self { runner, state, recipe: recipe.clone(), is_sharded, schedule, text })
    }

    /// Takes one step, and returns the loss of the whole job's batch.
    pub fn step(&mut self) -> Result<f64> {
        let Self { runner, state, recipe, .. } = self;
        let rows = runner.model().batch(&state.reading.next(&self.text, recipe), recipe.batch)?;
        let loss = runner.backward(&rows, &state.scaler)?;
        if state.scaler.update(runner.model_mut())? {
            runner.model_mut().clip_gradient_norm(1.0)?;
            state.optimizer.set_learning_rate(self.schedule.at(state.step));
            state.optimizer.step(runner.model_mut())?;
        }
        state.step += 1;
        Ok(loss)
    }

    /// How many steps it has taken.
    pub fn steps_taken(&self) -> usize {
        self.state.step
    }

    /// The model as it is now.
    pub fn model(&self) -> &AnyLlama {
        self.runner.model()
    }

    /// Whether the model is divided over the replicas or ranks.
    pub fn is_sharded(&self) -> bool {
        self.is_sharded
    }

    /// How the model is spread, if it is.
    pub fn plan(&self) -> Option<&Plan> {
        self.runner.plan()
    }

    /// Saves the run, which began from the checkpoint `base`. Every rank must call it.
    pub fn save(&self, path: &Path, base: &str) -> Result<()> {
        let run = (self.model().part(trained(&self.recipe))?, &self.state);
        let options =
            SaveOptions::new().metadata("flags", Value::from(self.flags(base)).to_string());
        Ok(World::join()?.save_with(&run, path, &options)?)
    }

    /// Goes on from a saved run, which must have had the same recipe, text and `base`.
    pub fn load(&mut self, path: &Path, base: &str) -> Result<()> {
        let file = Checkpoint::open(path)?;
        let stored: Value =
            file.metadata().get("flags").and_then(|x| x.parse().ok()).unwrap_or_default();
        if let Some((flag, own)) = self.flags(base).iter().find(|(flag, own)| stored[flag] != **own)
        {
            let (path, stored) = (path.display(), &stored[flag]);
            bail!(
                "the run in {path} had --{flag} {stored}, not {own}: repeat its flags, or give another --out"
            );
        }
        let model = self.runner.model_mut().part_mut(trained(&self.recipe))?;
        file.load(&mut (model, &mut self.state))?;
        ensure!(self.state.reading.fits(&self.text, &self.recipe), "{} is damaged", path.display());
        Ok(())
    }

    fn flags(&self, base: &str) -> Map<String, Value> {
        let mut flags = json!(Recipe { lr: Some(self.recipe.rate()), ..self.recipe.clone() });
        let digest = hash(&self.text);
        flags["data"] = format!("{} tokens with the hash {digest:x}", self.text.len()).into();
        flags["model"] = base.into();
        serde_json::from_value(flags).expect("a recipe is an object")
    }
}

fn trained(recipe: &Recipe) -> &'static str {
    if recipe.lora.is_some() { ADAPTERS } else { "" }
}
