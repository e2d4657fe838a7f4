//! Typed devices and tensors for libtorch, with derives that move, replicate and name a model's
//! parameters. The [manual] has a page for each subject.
//!
#![cfg_attr(all(doc, not(doctest)), doc = typetorch_macros::manual_page!("tour"))]
#![deny(unsafe_code)]

// The derives name this crate, also where it uses them itself.
extern crate self as typetorch;

// Each group of modules uses only those above it.

// Vocabulary.
pub mod device;
mod dtype;
mod error;
mod locked;
mod sealed;
mod shape;

// The C++ bridge.
mod sys;

// Choosing a device.
mod select;

// The leaves.
mod deferred;
mod outline;
mod tensor;

// Models as trees, and the engine that copies their leaves.
mod transfer;
pub mod tree;

// The calls on whole models.
pub mod checkpoint;
mod derives;
mod moves;
pub mod parameters;
pub mod prefetch;
pub mod serve;
mod stage;

// Where a model's stages run and rest.
mod plan;

// Layers and optimizers, and the way in from plain tch.
pub mod interop;
pub mod nn;
pub mod optim;

// Several devices and processes.
mod parallel;

pub use checkpoint::Checkpoint;
pub use derives::{Axis, Parameters, Replicate, ToDevice, boxed, container};
pub use device::{AnyDevice, Backend, Cause, Cpu, CpuN, Cuda, Device, Mps, Replica, StaticDevice};
pub use dtype::{AnyDType, DType, Elem, Float, Numeric, bf16, f16};
pub use error::{Error, ErrorKind, Result};
pub use moves::{
    Convert, DeviceOf, DevicesOf, Footprint, OnDevice, Rejected, Replicate, ToDevice, WorkingCopy,
    convert,
};
pub use outline::outline;
pub use parallel::{DataParallel, Failure, Items, Loss, ParallelOptions, RngState, Scatter, World};
#[doc(inline)]
pub use parameters::Parameters;
pub use plan::{Budgets, Place, Plan};
pub use prefetch::Batches;
pub use select::*;
pub use serve::Shared;
pub use shape::{
    AnyShape, At, Axis, Batch, Const, Dim, Dyn, EndsWith, Last, LastAxis, One, Shape, axis,
};
pub use shape::{S1, S2, S3, S4, S5, S6, S7, S8, StaticDim, StaticShape};
pub use stage::Stage;
pub use tch;
pub use tensor::{Generator, Parameter, Tensor, inference_mode, manual_seed, no_grad};
pub use tree::{Leaf, LeafRequest, Mode};

pub mod manual;
pub mod prelude;
pub mod rules;

/// What generated code needs. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use std::boxed::Box;

    pub use typenum::B0 as No;

    pub use crate::moves::{Boxable, ReplicateBounded, rebuild_boxed};
    pub use crate::rules::{MapBatch, MapDevice, Rewrite};
    pub use crate::tree::container::items;
    pub use crate::tree::field::{LeafProbe, Probe, SplitProbe};
    pub use crate::tree::field::{STORING, chunk, rebuild_device, walk_fields, walk_fields_mut};
    pub use crate::tree::path::{Label, Merge};
    pub use crate::tree::skipped::{DebugProbe, probe_skipped, unchecked};
    pub use crate::tree::{
        Context, Moves, Names, Path, Rebuild, Tree, TypeChange, Visit, VisitMut,
    };
}
