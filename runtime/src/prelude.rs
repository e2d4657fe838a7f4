//! Everything that a model's author types: `use typetorch::prelude::*`.

// Devices.
pub use crate::{AnyDevice, Cpu, CpuN, Cuda, Device, Mps, StaticDevice};
pub use crate::{select_device, with_device};

// Dtypes, shapes and tensors.
pub use crate::{AnyDType, DType, Elem, Float, bf16, f16};
pub use crate::{AnyShape, Batch, Const, Dim, Dyn, S1, S2, Shape};
pub use crate::{Parameter, Tensor};

// Trees and moves.
pub use crate::tch;
