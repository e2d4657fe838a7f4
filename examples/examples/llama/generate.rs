//! `llama generate`.

use std::io::{Write, stdout};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use typetorch::prelude::*;
use typetorch_examples::llama::{Llama, Pretrained, Sampling};

/// Prints a prompt and its continuation. The speed goes to standard error
#[derive(Args)]
pub struct Arguments {
    /// The text to continue, to which no chat template is added
    #[arg(long, allow_hyphen_values = true)]
    prompt: String,

    /// How many tokens to add, unless the model ends the text sooner
    #[arg(long, default_value_t = 20, allow_negative_numbers = true)]
    tokens: usize,

    /// A repository on huggingface.co, or a folder
    #[arg(long, value_name = "REPO_OR_FOLDER", default_value = crate::DEFAULT_MODEL)]
    model: String,

    /// The dtype of the weights and the arithmetic
    #[arg(long, default_value = "f32", ignore_case = true)]
    dtype: Precision,

    /// cpu, cpu:N, cuda:N or mps [default: a GPU if there is one]
    #[arg(long)]
    device: Option<AnyDevice>,

    /// Spreads a model that no device can hold: `auto`, or budgets such as cuda:0=20GiB,cpu=64GiB
    #[arg(long, value_name = "BUDGETS", conflicts_with = "device")]
    spread: Option<Budgets>,

    /// Draws tokens at this temperature [default: 0, the most likely token; 1 with --top-p]
    #[arg(long, allow_negative_numbers = true)]
    temperature: Option<f64>,

    /// Draws only from the fewest tokens that have this much of the probability
    #[arg(long, allow_negative_numbers = true)]
    top_p: Option<f64>,

    /// The seed of the draws [default: a new one]
    #[arg(long)]
    seed: Option<u64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    Bf16,
}

impl Arguments {
    pub fn run(self) -> Result<()> {
        let temperature = self.temperature.unwrap_or(self.top_p.map_or(0.0, |_| 1.0));
        let top_p = self.top_p.unwrap_or(1.0);
        ensure!(
            (0.0..f64::INFINITY).contains(&temperature),
            "--temperature must be 0 or more, not {temperature}"
        );
        ensure!(top_p > 0.0 && top_p <= 1.0, "--top-p must be above 0 and at most 1, not {top_p}");
        ensure!(!self.prompt.is_empty(), "the prompt is empty: give some text to continue");

        let (pretrained, sampling) =
            (Pretrained::open(&self.model)?, Sampling { temperature, top_p });
        match self.dtype {
            Precision::F32 => self.print::<f32>(&pretrained, sampling),
            Precision::Bf16 => self.print::<bf16>(&pretrained, sampling),
        }
    }

    fn load<T: Float>(
        &self,
        pretrained: &Pretrained,
        length: usize,
    ) -> Result<Llama<AnyDevice, T>> {
        let Some(budgets) = &self.spread else {
            return pretrained.load(self.device.unwrap_or_else(select_device));
        };
        let mut model = outline(|| pretrained.load(AnyDevice::Cpu(0)))?;
        eprintln!("{}", model.spread_to_generate(budgets, length, self.tokens)?);
        Ok(model)
    }

    fn print<T: Float>(&self, pretrained: &Pretrained, sampling: Sampling) -> Result<()> {
        use std::hash::{BuildHasher, RandomState};
        let prompt = pretrained.tokenizer.encode(&self.prompt)?;
        let model = self.load::<T>(pretrained, prompt.len())?;
        manual_seed(self.seed.unwrap_or_else(|| RandomState::new().hash_one(())));
        let (length, mut times) = (prompt.len(), vec![Instant::now()]);
        let goes_on = |token: &Result<u32>| {
            !token.as_ref().is_ok_and(|id| pretrained.config.eos_token_id.contains(id))
        };
        let tokens =
            model.generate(&prompt, self.tokens, sampling)?.inspect(|_| times.push(Instant::now()));
        write!(stdout(), "{}", self.prompt)?;
        pretrained.tokenizer.write(prompt, tokens.take_while(goes_on), stdout())?;
        writeln!(stdout())?;

        if let [start, first, later @ ..] = &times[..] {
            eprintln!("prompt: {length} tokens in {:.3} s", (*first - *start).as_secs_f64());
            if let Some(last) = later.last() {
                let rate = later.len() as f64 / (*last - *first).as_secs_f64();
                eprintln!("decoding: {} tokens at {rate:.1} tokens/s", later.len());
            }
        }
        Ok(())
    }
}
