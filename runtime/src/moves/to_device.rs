//! The `ToDevice` trait.

use super::replace::{ReplaceDevice, replace_device};
use super::{Rejected, WorkingCopy, convert, map, query};
use crate::device::{AnyDevice, Device};
use crate::dtype::{AnyDType, Float};
use crate::error::Result;
use crate::tensor::Tensor;
use crate::transfer::{Copying, Request, transfer};
use crate::tree::{Moves, Rebuild, Tree};

/// A value that moves between devices, and changes its type to say so. Derive it.
///
/// Every call is all or nothing. Ties and overlapping views survive, parameters stay trainable or
/// frozen and bring their gradients, and the copy has finished when the call returns. A leaf whose
/// type names its device or dtype outright is pinned, and keeps it.
///
/// ```
/// use typetorch::prelude::*;
///
/// #[derive(ToDevice)]
/// struct Head<D: Device, T: Float = f32> {
///     weight: Parameter<S2<4, 2>, T, D>,
///     dropout: f64,
/// }
///
/// let head: Head<Cpu> = Head { weight: Parameter::new(Tensor::randn(Cpu)), dropout: 0.1 };
/// let moved: Head<CpuN<1>> = head.to_device(CpuN::<1>)?;
/// let small: Head<CpuN<1>, bf16> = moved.to_dtype()?;
/// assert_eq!(small.device()?, Some(AnyDevice::Cpu(1)));
/// # Ok::<(), typetorch::Error>(())
/// ```
///
/// # Errors
/// A device that is missing or full, a tie that would be split, a cast that would overflow, and a call
/// that would change nothing. The error has the field's [`path`](crate::Error::path).
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not implement `ToDevice`",
    label = "this cannot be moved between devices",
    note = "add `#[derive(ToDevice)]`; `Replicate` needs it as `Copy` needs `Clone`",
    note = "if it has that derive, move the bounds on its type parameters from the struct to the `impl`"
)]
pub trait ToDevice: Tree<Moves> + Rebuild<Self> {
    /// This type on the device `D`.
    type On<D: Device>: ToDevice + Rebuild<Self>;

    /// This type with floats of the dtype `T`.
    type As<T: Float>: ToDevice + Rebuild<Self>;

    /// The type's device parameters as nested pairs that end in `Rest`.
    #[doc(hidden)]
    type DeviceList<Rest>;

    /// An independent copy on `device`, even if the value is there already.
    #[doc(alias("to", "cuda", "set_device"))]
    fn to_device<D: Device>(&self, device: D) -> Result<Self::On<D>> {
        transfer(self, Request::to(device, Copying::Always))
    }

    /// Moves the value to `device`. What is there already is not copied. On failure the error
    /// hands the value back.
    fn into_device<D: Device>(self, device: D) -> Result<Self::On<D>, Rejected<Self>> {
        Rejected::attempt(self, Request::to(device, Copying::IfNeeded))
    }

    /// An independent copy in which the part that is on `from` is on `to`.
    fn replace_device<A: Device, B: Device>(
        &self,
        from: A,
        to: B,
    ) -> Result<<Self as ReplaceDevice<A, B>>::Out>
    where
        Self: ReplaceDevice<A, B>,
    {
        replace_device(self, from, to)
    }

    /// An independent copy whose generic and dynamic floats are `T`. Integers stay as they are.
    #[doc(alias("half", "bfloat16", "set_kind"))]
    fn to_dtype<T: Float>(&self) -> Result<Self::As<T>> {
        transfer(self, Request { dtype: T::KIND, ..Request::STAY })
    }

    /// An independent copy with the devices and dtypes that `Target` names.
    ///
    /// Dynamic leaves follow their struct's device and dtype parameters, where those all change
    /// to the same thing.
    fn convert<Target: Rebuild<Self>>(&self) -> Result<Target> {
        convert(self)
    }

    /// A [working copy](WorkingCopy) with floats of the dtype `T`, for mixed precision: gradients flow
    /// back to this value, whose weights keep their own precision.
    #[doc(alias("autocast", "amp"))]
    fn cast<T: Float>(&self) -> Result<WorkingCopy<'_, Self::As<T>>> {
        WorkingCopy::of(self, Request { dtype: T::KIND, ..Request::STAY })
    }

    /// A [working copy](WorkingCopy) on `device`: gradients flow back to this value.
    fn value_on<D: Device>(&self, device: D) -> Result<WorkingCopy<'_, Self::On<D>>> {
        WorkingCopy::of(self, Request::to(device, Copying::IfNeeded))
    }

    /// A new, independent value in which each parameter and buffer is what `map` makes of it.
    ///
    /// `map` gets a tie once, under its first path, and autograd records nothing. Stored views follow
    /// their weights, and transient tensors are copied. A result that its field's type does not allow
    /// is an error.
    ///
    /// ```
    /// use typetorch::{nn::Linear, prelude::*};
    ///
    /// let layer = Linear::<2, 3, Cpu>::new(Cpu);
    /// let zeros = layer.map_tensors(|_path, tensor| tensor.zeros_like())?;
    /// assert_eq!(zeros.weight.abs().sum().item(), 0.0);
    /// # Ok::<(), typetorch::Error>(())
    /// ```
    #[doc(alias("tree_map", "fmap"))]
    fn map_tensors(&self, mut map: impl FnMut(&str, &Tensor) -> Tensor) -> Result<Self> {
        map::map_tensors(self, &mut map)
    }

    /// Forgets the devices in the type. No tensor is copied.
    ///
    /// # Panics
    /// If the value nests too deeply to be walked, or a [`Leaf`](crate::Leaf) in it fails to stay.
    #[track_caller]
    fn erase_device(self) -> Self::On<AnyDevice> {
        transfer(&self, Request { copying: Copying::Never, ..Request::STAY })
            .expect("cannot erase the devices")
    }

    /// Forgets the float dtypes in the type. No tensor is copied. It panics as
    /// [`erase_device`](Self::erase_device) does.
    #[track_caller]
    fn erase_dtypes(self) -> Self::As<AnyDType> {
        transfer(&self, Request { copying: Copying::Never, ..Request::STAY })
            .expect("cannot erase the dtypes")
    }

    /// Checks that the value is on `device` already, and says so in its type. No tensor is copied.
    fn narrow_device<D: Device>(self, device: D) -> Result<Self::On<D>, Rejected<Self>> {
        Rejected::attempt(self, Request::to(device, Copying::Never))
    }

    /// The one device that the tensors are on, or `None` if there are no tensors. If they are on
    /// several, the error names two fields that disagree.
    fn device(&self) -> Result<Option<AnyDevice>> {
        query::device(self)
    }

    /// Each device that a tensor is on, once, in the order of the fields.
    ///
    /// # Panics
    /// If a `RefCell` or lock in the value is held for writing.
    #[track_caller]
    fn devices(&self) -> Vec<AnyDevice> {
        query::devices(self)
    }
}
