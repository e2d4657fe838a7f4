//! Llama as derived structs, on typed operations alone, with every size from its `config.json`.

mod config;
mod generate;
mod model;
#[cfg(feature = "hub")]
mod pretrained;
mod rope;

pub use config::Config;
pub use generate::{Generation, Sampling};
pub use model::{Cache, Llama, Seq, Tokens, Vocab};
#[cfg(feature = "hub")]
pub use pretrained::Pretrained;
