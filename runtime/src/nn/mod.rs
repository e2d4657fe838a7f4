//! Layers, with PyTorch's names, layouts and initialisation.
//!
//! They derive what any model derives, and their fields are public, so a struct literal builds one
//! from parameters that exist. `Linear<784, 10>` is short for `LinearOf<Const<784>, Const<10>>`:
//! the `Of` forms also take named axes, and [`Dyn`](crate::Dyn) for a size that is read at run time.
//!
//! ```
//! use typetorch::nn::{Dropout, Linear};
//! use typetorch::prelude::*;
//!
//! #[derive(ToDevice, Replicate, Parameters)]
//! struct Mlp<D: Device, T: Float = f32> {
//!     hidden: Linear<784, 64, D, T>,
//!     dropout: Dropout,
//!     output: Linear<64, 10, D, T>,
//! }
//!
//! impl<D: Device, T: Float> Mlp<D, T> {
//!     fn forward<B: Dim>(&self, x: &Tensor<shape![B, 784], T, D>) -> Tensor<shape![B, 10], T, D> {
//!         self.output.forward(&self.dropout.forward(&self.hidden.forward(x).relu()))
//!     }
//! }
//!
//! let mlp: Mlp<Cpu> =
//!     Mlp { hidden: Linear::new(Cpu), dropout: Dropout::new(0.1), output: Linear::new(Cpu) };
//! assert_eq!(mlp.forward(&Tensor::<S2<3, 784>, _, _>::zeros(Cpu)).shape(), [3, 10]);
//! ```
//!
//! Like the tensor's own, the constructors and forward passes panic on what types cannot rule out:
//! an absent device, or dynamic sizes, dtypes or devices that disagree.

mod batch_norm;
mod conv;
mod conv1d;
mod dropout;
mod embedding;
mod init;
mod linear;
mod lora;
mod norm;
mod pool;

pub use batch_norm::{BatchNorm2d, BatchNorm2dOf};
pub use conv::{Conv2d, Conv2dConfig, Conv2dOf};
pub use conv1d::{Conv1d, Conv1dConfig, Conv1dOf};
pub use dropout::Dropout;
pub use embedding::{Embedding, EmbeddingOf, PaddedEmbedding, PaddedEmbeddingOf};
pub use linear::{Linear, LinearOf};
pub use lora::{LoraLinear, LoraLinearOf};
pub use norm::{GroupNorm, GroupNormOf, LayerNorm, LayerNormOf, RmsNorm, RmsNormOf};
pub use pool::{AdaptiveAvgPool2d, MaxPool2d};

pub use crate::tensor::{Attention, CrossEntropy};
