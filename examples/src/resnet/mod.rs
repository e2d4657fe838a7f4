//! ResNet-18, as timm and torchvision lay it out.

mod model;
#[cfg(feature = "hub")]
mod preprocess;
#[cfg(feature = "hub")]
mod pretrained;

pub use model::{Class, Images, ResNet18};
#[cfg(feature = "hub")]
pub use pretrained::Pretrained;
