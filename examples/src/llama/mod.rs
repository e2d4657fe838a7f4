//! Llama as derived structs, on typed operations alone, with every size from its `config.json`.

mod config;
#[cfg(feature = "hub")]
mod export;
mod finetune;
mod generate;
mod model;
#[cfg(feature = "hub")]
mod pretrained;
mod recipe;
mod rope;
mod runner;
mod spread;

pub use config::Config;
#[cfg(feature = "hub")]
pub use export::WEIGHTS;
pub use finetune::{AnyLlama, Finetune};
pub use generate::{Generation, Sampling};
pub use model::{Cache, Llama, Seq, Tokens, Vocab};
#[cfg(feature = "hub")]
pub use pretrained::Pretrained;
pub use recipe::{Precision, Recipe};
pub use runner::Hardware;
