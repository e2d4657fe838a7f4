//! Runs a Llama checkpoint.
//!
//! ```sh
//! cargo run --release --example llama -- generate --prompt "The capital of France is" --tokens 12
//! ```

mod generate;

use clap::Parser;

/// Runs any plain Llama checkpoint.
#[derive(Parser)]
enum Command {
    Generate(generate::Arguments),
}

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Generate(arguments) => arguments.run(),
    }
}
