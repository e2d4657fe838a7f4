//! Typed devices and tensors for libtorch, with derives that move, replicate and name a model's
//! parameters.
#![deny(unsafe_code)]

// Each group of modules uses only those above it.

// Vocabulary.
mod device;
mod dtype;
mod error;
mod sealed;
mod shape;

// The C++ bridge.
mod sys;

// Choosing a device.
mod select;

// The leaves.
mod parameter;
mod tensor;

pub use device::*;
pub use dtype::*;
pub use error::{Error, ErrorKind, Result};
pub use parameter::Parameter;
pub use select::*;
pub use shape::*;
pub use tch;
pub use tensor::*;
pub use typetorch_macros::Axis;

pub mod prelude;
pub mod rules;
