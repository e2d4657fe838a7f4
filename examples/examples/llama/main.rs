//! Runs or fine-tunes a Llama checkpoint.
//!
//! ```sh
//! cargo run --release --example llama -- generate --prompt "The capital of France is" --tokens 12
//! cargo run --release --example llama -- finetune --data book.txt --steps 100 --lora 8 --out tuned
//! ```

mod finetune;
mod generate;

use clap::Parser;

/// Runs or fine-tunes any plain Llama checkpoint.
#[derive(Parser)]
enum Command {
    Generate(generate::Arguments),
    Finetune(finetune::Arguments),
}

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Generate(arguments) => arguments.run(),
        Command::Finetune(arguments) => arguments.run(),
    }
}
