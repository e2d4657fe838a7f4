//! The typed tensor and its operations.

mod handle;

pub(crate) use handle::Handle;
pub use handle::Tensor;
