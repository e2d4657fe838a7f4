//! Rebuilding a value under another type.

use tch::Kind;

use super::{Context, Moves, Path, Walk};
use crate::device::{AnyDevice, Device, Placement};
use crate::dtype::DType;
use crate::error::Result;

/// `Self` has the structure of `Source`, on other devices or in other dtypes.
#[diagnostic::on_unimplemented(
    message = "`{Source}` cannot be converted to `{Self}`",
    note = "a conversion changes devices and floating-point dtypes, and nothing else",
    note = "a type parameter that no move should change can be marked `#[typetorch(fixed)]`"
)]
pub trait Retag<Source>: Walk<Moves> + Sized {
    /// How the type's parameters differ from the source's.
    const CHANGE: Change = Change::NONE;

    /// Copies the structure. The leaves still hold the source's tensors, so the result is not true
    /// to its type until the orders left in `cx` have been carried out.
    fn retag(source: &Source, at: &Path<'_>, cx: Context<'_>) -> Result<Self>;
}

/// What a change of type parameters does to devices and dtypes.
///
/// A conversion names no device, so dynamic leaves learn from this where their struct is going.
#[derive(Clone, Copy)]
pub struct Change {
    pub(super) device: Shift<AnyDevice>,
    pub(super) dtype: Shift<Kind>,
}

#[derive(Clone, Copy)]
pub(super) enum Shift<T> {
    /// There is no such parameter.
    Silent,
    /// Every such parameter changes, and to this.
    To(T),
    /// Some stay, or they part.
    Unclear,
}

const fn same_device(a: AnyDevice, b: AnyDevice) -> bool {
    use AnyDevice::{Cpu, Cuda, Mps};
    matches!((a, b), (Cpu(a), Cpu(b)) | (Cuda(a), Cuda(b)) if a == b)
        || matches!((a, b), (Mps, Mps))
}

impl Change {
    /// No parameter is a device or a dtype.
    pub const NONE: Self = Self { device: Shift::Silent, dtype: Shift::Silent };

    /// A device parameter goes from `A` to `B`.
    pub const fn device<A: Device, B: Device>() -> Self {
        let device = match (A::PLACEMENT, B::PLACEMENT) {
            (Placement::Fixed(a), Placement::Fixed(b)) if same_device(a, b) => Shift::Unclear,
            (_, Placement::Fixed(b)) => Shift::To(b),
            _ => Shift::Unclear,
        };
        Self { device, ..Self::NONE }
    }

    /// A dtype parameter goes from `A` to `B`.
    pub const fn dtype<A: DType, B: DType>() -> Self {
        let dtype = match (A::KIND, B::KIND) {
            (Some(a), Some(b)) if a as u8 == b as u8 => Shift::Unclear,
            (_, Some(b)) => Shift::To(b),
            _ => Shift::Unclear,
        };
        Self { dtype, ..Self::NONE }
    }

    /// Both changes at once.
    pub const fn and(self, other: Self) -> Self {
        let device = match (self.device, other.device) {
            (Shift::Silent, only) | (only, Shift::Silent) => only,
            (Shift::To(a), Shift::To(b)) if same_device(a, b) => self.device,
            _ => Shift::Unclear,
        };
        let dtype = match (self.dtype, other.dtype) {
            (Shift::Silent, only) | (only, Shift::Silent) => only,
            (Shift::To(a), Shift::To(b)) if a as u8 == b as u8 => self.dtype,
            _ => Shift::Unclear,
        };
        Self { device, dtype }
    }
}
