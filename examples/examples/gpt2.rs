//! Continues a text with GPT-2.
//!
//! ```sh
//! cargo run --release --example gpt2 -- --prompt "The capital of France is" --tokens 12
//! ```

use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use clap::Parser;
use typetorch::prelude::*;
use typetorch_examples::gpt2::Pretrained;

/// Prints a prompt and its greedy continuation by GPT-2.
#[derive(Parser)]
struct Arguments {
    /// The text to continue
    #[arg(long, allow_hyphen_values = true, value_parser = some_text)]
    prompt: String,

    /// How many tokens to add, unless the model ends the text sooner
    #[arg(long, default_value_t = 20, allow_negative_numbers = true)]
    tokens: usize,

    /// A GPT-2 checkpoint of width 768: a repository on huggingface.co, or a folder
    #[arg(long, value_name = "REPO_OR_FOLDER", default_value = "distilbert/distilgpt2")]
    model: String,

    /// cpu, cpu:N, cuda:N or mps [default: a GPU if there is one]
    #[arg(long)]
    device: Option<AnyDevice>,
}

fn some_text(text: &str) -> Result<String> {
    ensure!(!text.is_empty(), "the prompt is empty: give some text to continue");
    Ok(text.into())
}

fn main() -> Result<()> {
    let Arguments { prompt, tokens, model, device } = Arguments::parse();
    let checkpoint = Pretrained::open(&model)?;
    let gpt2 = checkpoint.load(device.unwrap_or_else(select_device))?;
    checkpoint.complete(&gpt2, &prompt, tokens, stdout())?;
    Ok(writeln!(stdout())?)
}
