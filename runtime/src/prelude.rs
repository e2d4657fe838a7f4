//! Everything that a model's author types: `use typetorch::prelude::*`.

// Devices.
pub use crate::{AnyDevice, Cpu, CpuN, Cuda, Device, Mps, StaticDevice};
pub use crate::{Batches, Footprint, Shared, select_device, with_device};

// Dtypes, shapes and tensors.
pub use crate::{AnyDType, DType, Elem, Float, Numeric, bf16, f16, with_dtype};
pub use crate::{
    AnyShape, EndsWith, LastAxis, S1, S2, S3, S4, S5, S6, S7, S8, Shape, shape, with_shape,
};
pub use crate::{At, Axis, Batch, Const, Dim, Dyn, Last, One, at, axis, field, to, total};
pub use crate::{Parameter, Tensor, inference_mode, manual_seed, no_grad};

// Training.
pub use crate::optim::Optimizer;

// Trees and moves.
pub use crate::{Convert, DeviceOf, DevicesOf, Mode, Parameters, Replicate, Stage, ToDevice, tch};

// Checkpoints.
pub use crate::{Checkpoint, RngState};

// Several devices.
pub use crate::{Budgets, Place, Plan, outline};
pub use crate::{DataParallel, Loss, ParallelOptions, Scatter, World};
