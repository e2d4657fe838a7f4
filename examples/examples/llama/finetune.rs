//! `llama finetune`.

use std::io::{Write, stdout};
use std::{fs, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use indicatif::ProgressBar;
use typetorch::prelude::*;
use typetorch_examples::llama::{Finetune, Hardware, Pretrained, Recipe, WEIGHTS};

/// Trains on a text, and prints each step's loss. It also runs under torchrun
#[derive(Args)]
pub struct Arguments {
    /// The text to learn, in UTF-8
    #[arg(long, value_name = "TEXT_FILE")]
    data: PathBuf,

    /// The steps of the whole schedule: a tenth of warm-up, and a cosine down to 0
    #[arg(long, allow_negative_numbers = true)]
    steps: usize,

    /// A repository on huggingface.co, or a folder
    #[arg(long, value_name = "REPO_OR_FOLDER", default_value = crate::DEFAULT_MODEL)]
    model: String,

    #[command(flatten)]
    recipe: Recipe,

    /// The devices that share each batch, such as cpu:0,cpu:1 [default: a GPU if there is one]
    #[arg(long, value_name = "DEVICES", value_delimiter = ',', visible_alias = "device")]
    replicas: Vec<AnyDevice>,

    /// Divides weights, gradients and the optimizer's state over the replicas, or under torchrun over the ranks
    #[arg(long, conflicts_with = "spread")]
    shard: bool,

    /// Spreads a model that no device can hold: `auto`, or budgets such as cuda:0=20GiB,cpu=64GiB
    #[arg(long, value_name = "BUDGETS", conflicts_with = "replicas")]
    spread: Option<Budgets>,

    /// Computes activations again for the backward pass, to save memory
    #[arg(long)]
    recompute: bool,

    /// Where to save the run and its result. A run that is there goes on
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,

    /// Saves and exits once the run has taken K steps
    #[arg(long, value_name = "K", requires = "out", allow_negative_numbers = true)]
    stop_after: Option<usize>,

    /// Also saves the run after each N steps
    #[arg(long, value_name = "N", default_value = "100", allow_negative_numbers = true)]
    save_every: std::num::NonZeroUsize,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let (leads, path) = (World::join()?.rank() == 0, self.run_file()?);
        let base = Pretrained::open(&self.model)?;
        let mut run = self.start(&base)?;
        run.plan().inspect(|plan| eprintln!("{plan}"));
        if let Some(path) = path.as_ref().filter(|path| path.exists()) {
            run.load(path, &base.name)?;
            leads.then(|| eprintln!("resuming after step {} of {}", run.steps_taken(), self.steps));
        }

        let last = self.stop_after.unwrap_or(self.steps).min(self.steps);
        let bar = if leads { ProgressBar::new(self.steps as u64) } else { ProgressBar::hidden() };
        for step in run.steps_taken() + 1..=last {
            let loss = run.step()?;
            if let Some(path) =
                path.as_ref().filter(|_| step % self.save_every == 0 || step == last)
            {
                run.save(path, &base.name)?;
            }
            bar.set_position(step as u64);
            if leads {
                bar.suspend(|| writeln!(stdout(), "step {step} loss {loss:.6}"))?;
            }
        }
        bar.finish_and_clear();
        self.out.iter().try_for_each(|folder| run.export(&base, folder))
    }

    fn start(&self, base: &Pretrained) -> Result<Finetune> {
        ensure!(
            self.steps > 0 && self.stop_after != Some(0),
            "--steps and --stop-after must be above 0"
        );
        ensure!(!base.has_adapters(), "{} holds adapters: give their base as --model", self.model);
        let text = fs::read_to_string(&self.data)
            .with_context(|| format!("cannot read {}", self.data.display()))?;
        let text =
            base.tokenizer.encode(&text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))?;
        self.recipe.check(&base.config, text.len())?;

        let start = |model, hardware| {
            Finetune::new(model, text, &self.recipe, self.steps, hardware, self.recompute)
        };
        let in_outline = || outline(|| base.load_for(&self.recipe, AnyDevice::Cpu(0)));
        if let Some(budgets) = &self.spread {
            return start(in_outline()?, Hardware::Spread(budgets));
        }
        let devices =
            if self.replicas.is_empty() { vec![select_device()] } else { self.replicas.clone() };
        match self.shard {
            true => start(in_outline()?, Hardware::Sharded(&devices)),
            false => start(base.load_for(&self.recipe, devices[0])?, Hardware::Replicas(&devices)),
        }
    }

    /// Where the run is saved, in a folder that holds no other weights.
    fn run_file(&self) -> Result<Option<PathBuf>> {
        let Some(folder) = &self.out else { return Ok(None) };
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        // Sharded ranks write a folder. A run that is there keeps its form.
        let [file, shards] = ["run.safetensors", "run"].map(|name| folder.join(name));
        let path = if shards.is_dir() || self.shard && !file.exists() { shards } else { file };
        let mut foreign = WEIGHTS.iter().chain(&["config.json"]).filter(|_| !path.exists());
        if let Some(name) = foreign.find(|name| folder.join(name).exists()) {
            bail!(
                "{} has a {name} and no run: give another --out, so that it stays",
                folder.display()
            );
        }
        Ok(Some(path))
    }
}
