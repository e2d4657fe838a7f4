//! The typed tensor and its operations.

// The type, and what every operation shares.
mod call;
mod handle;
pub(crate) mod operand;
mod parameter;

// Making, reading and retyping.
pub(crate) mod data;
pub(crate) mod dispatch;
mod format;
mod gradual;
pub(crate) mod make;

// Operations.
mod arrange;
mod attention;
mod autograd;
mod images;
mod in_place;
mod index;
mod join;
mod layers;
mod layout;
mod losses;
mod operators;
mod pointwise;
mod products;
mod random;
mod reduce;
mod reshape;

pub use attention::Attention;
pub use autograd::{inference_mode, no_grad};
pub(crate) use handle::Handle;
pub use handle::Tensor;
pub use losses::{CrossEntropy, Each, Reduction};
pub use parameter::Parameter;
pub use random::{Generator, manual_seed};
