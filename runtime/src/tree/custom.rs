//! Leaves that users write.

use tch::Kind;

use crate::device::AnyDevice;
use crate::error::Result;

/// A type with a move of its own, such as a handle on a foreign buffer.
///
/// Implement this, and put `#[typetorch(leaf)]` beside the derives, which then call it instead of
/// looking at the fields. Its type does not change in a move, and it has no parameters.
///
/// ```
/// use typetorch::{Leaf, LeafRequest, Result, prelude::*};
///
/// #[derive(ToDevice)]
/// #[typetorch(leaf)]
/// struct Workspace {
///     device: AnyDevice,
/// }
///
/// impl Leaf for Workspace {
///     fn location(&self) -> Option<AnyDevice> {
///         Some(self.device)
///     }
///
///     fn transfer(&self, request: LeafRequest) -> Result<Self> {
///         Ok(Self { device: request.device.unwrap_or(self.device) })
///     }
/// }
///
/// let moved = vec![Workspace { device: Cpu.into() }].to_device(CpuN::<1>)?;
/// assert_eq!(moved[0].device, AnyDevice::Cpu(1));
/// # Ok::<(), typetorch::Error>(())
/// ```
///
/// # Errors
/// An error of [`transfer`](Self::transfer) fails the whole call, and gets the field's path.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is marked `#[typetorch(leaf)]` but does not implement `Leaf`",
    note = "write `impl typetorch::Leaf for {Self}`, or remove the attribute to have its fields moved"
)]
pub trait Leaf: Sized {
    /// The device that the value is on. `None`, for unknown, yields to the values around it.
    fn location(&self) -> Option<AnyDevice>;

    /// Makes the value that replaces this one. It must leave `self` as it is, because the move may
    /// yet fail elsewhere.
    fn transfer(&self, request: LeafRequest) -> Result<Self>;

    /// How much memory the value takes on its device.
    fn bytes(&self) -> usize {
        0
    }
}

/// What a move or cast asks of a [`Leaf`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LeafRequest {
    /// Where to go; `None` to stay.
    pub device: Option<AnyDevice>,
    /// The dtype for floating-point data; `None` to keep it.
    pub dtype: Option<Kind>,
    /// The original is about to be dropped, so the result may share its memory.
    pub may_share: bool,
}
