//! The way in from plain tch: its layers as fields, and its `VarStore`.
//!
//! | tch's type | `Parameters` | `ToDevice` and `Replicate` |
//! |---|---|---|
//! | `Tensor`, `Linear`, `Id`, `LSTMState`, `GRUState` | yes | yes |
//! | convolutions, norms, `Embedding` | yes | when made by [`interop::nn`](nn) |
//! | `LSTM`, `GRU`, `Sequential`, `Func`, `CModule`, `VarStore`, `Optimizer` | no | no |
//!
//! Each "no" is a compile error that says what to do.

mod layers;
mod movable;
pub mod nn;
mod optimizer;
mod refusals;
mod var_store;

pub use movable::Movable;
pub use var_store::{copy_from_var_store, copy_to_var_store, to_var_store};
