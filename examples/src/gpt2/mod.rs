//! GPT-2 as derived structs, on typed operations alone, with what runs its published checkpoints.

mod config;
mod generate;
mod model;
#[cfg(feature = "hub")]
mod pretrained;

pub use config::Config;
pub use generate::Greedy;
pub use model::{Cache, Gpt2, Seq, Vocab};
#[cfg(feature = "hub")]
pub use pretrained::Pretrained;
