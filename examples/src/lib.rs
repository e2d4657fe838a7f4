//! Models and helpers that the examples share.

pub mod gpt2;
#[cfg(feature = "hub")]
pub mod hub;
pub mod llama;
pub mod resnet;
#[cfg(feature = "hub")]
pub mod text;
