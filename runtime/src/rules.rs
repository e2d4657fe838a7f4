//! The traits that work out an operation's result type, or refuse it.
//!
//! Code that is generic over device, float dtype and axes needs none of them. They are for the
//! bounds of a new operation that is generic over whole shapes, batches or lists of devices.

pub use crate::device::same::SameDevice;
pub use crate::dtype::Number;
pub use crate::dtype::promote::{Promote, SameDType};
pub use crate::moves::{Devices, MapBatch, MapDevice, OnDevices};
pub use crate::moves::{Pairwise, ReplaceDevice, Rewrite};
pub use crate::parallel::{Divisible, GatherFrom, ScatterTo};
pub use crate::shape::Named;
pub use crate::shape::broadcast::Broadcast;
pub use crate::shape::length::{Index, Length};
pub use crate::shape::locate::{AxisAt, Has, InsertAt};
pub use crate::shape::matmul::{Matmul, Transpose};
pub use crate::shape::same::{Relabel, SameShape};
pub use crate::shape::width::{Field, Record, Single, Variants, Width};
pub use crate::stage::{Inputs, Lend, Replayable};
pub use crate::tensor::data::{ArrayShape, FromElements, Nested};
pub use crate::tensor::operand::Operand;
pub use crate::tensor::{Each, Reduction};
pub use crate::tree::stored::Storable;

/// What the expansions of the shape and dispatch macros use.
#[doc(hidden)]
pub mod __private {
    pub use std::vec::Vec;

    pub use crate::select::dispatch::{opaque, unlisted_device};
    pub use crate::shape::check::{InRange, Joined};
    pub use crate::shape::check::{
        index as check_index, reshape as check_reshape, total as check_total,
    };
    pub use crate::shape::target::{Checked, Concrete, Target, given};
    pub use crate::tensor::data::{Ragged, put_field, take_field};
    pub use crate::tensor::dispatch::{has_shape, unlisted_dtype, unlisted_shape};
}
