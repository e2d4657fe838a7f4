//! Typed devices and tensors for libtorch, with derives that move, replicate and name a model's
//! parameters.
#![deny(unsafe_code)]

// The derives name this crate, also where it uses them itself.
extern crate self as typetorch;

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
mod deferred;
mod parameter;
mod tensor;

// Models as trees, the engine that copies their leaves, and the calls built on the two.
mod moves;
mod transfer;
mod tree;

// Measuring, feeding and sharing what is on a device.
mod resident;

// A model's tensors by path, and their files.
mod checkpoint;
mod inventory;
mod pattern;

// Working with a model's parameters.
mod parameters;

// Layers and optimizers.
pub mod nn;
pub mod optim;

// The way in from plain tch.
pub mod interop;

// Several devices and processes.
mod parallel;

pub use checkpoint::{Checkpoint, LeftOut};
pub use device::*;
pub use dtype::*;
pub use error::{Error, ErrorKind, Result};
pub use moves::{Convert, DeviceOf, Devices, DevicesOf, OnDevice, OnDevices, Pairwise};
pub use moves::{Rejected, ReplaceDevice, Replicate, ToDevice, convert};
pub use parallel::*;
pub use parameter::Parameter;
pub use parameters::*;
pub use resident::*;
pub use select::*;
pub use shape::*;
pub use tch;
pub use tensor::*;
pub use tree::{Leaf, LeafRequest, Mode};
pub use typetorch_macros::{Axis, Parameters, Replicate, ToDevice, boxed};

pub mod prelude;
pub mod rules;

/// What generated code needs. It may change in any release.
#[doc(hidden)]
pub mod __private {
    pub use std::boxed::Box;

    pub use typenum::B0 as No;

    pub use crate::moves::{Boxable, MapBatch, MapDevice, ReplicateBounded, Rewrite, retag_boxed};
    pub use crate::tree::field::{AsPlain, probe, probe_leaf, probe_skipped, probe_split};
    pub use crate::tree::field::{chunk, retag_device, walk_fields, walk_fields_mut};
    pub use crate::tree::{
        Change, Context, Label, Merge, Moves, Names, Path, Retag, Visit, VisitMut, Walk,
    };
}
