//! Layers behind `Box<dyn Trait>`, for `#[typetorch::boxed]`.

use std::any::{TypeId, type_name};

use super::ToDevice;
use crate::device::AnyDevice;
use crate::dtype::{self, AnyDType, Float, bf16, f16};
use crate::error::{Error, ErrorKind, Result};
use crate::tree::{Context, Path, Retag};

/// A layer whose type need not change when it moves.
pub trait Boxable: ToDevice<On<AnyDevice> = Self> + Retag<Self> + 'static {}

impl<L: ToDevice<On<AnyDevice> = L> + Retag<L> + 'static> Boxable for L {}

/// Retags a boxed layer as its own type. A cast that would have changed that type is an error,
/// since it would otherwise pass the layer by.
pub fn retag_boxed<L: Boxable>(layer: &L, at: &Path<'_>, cx: Context<'_>) -> Result<L> {
    fn changes<L: Boxable, T: Float>(cx: Context<'_>) -> bool {
        cx.request.dtype == T::KIND && TypeId::of::<L::As<T>>() != TypeId::of::<L>()
    }
    let changes = changes::<L, f16>(cx)
        || changes::<L, bf16>(cx)
        || changes::<L, f32>(cx)
        || changes::<L, f64>(cx);
    let typed = TypeId::of::<L::As<AnyDType>>() != TypeId::of::<L>();
    if let (Some(kind), true) = (cx.request.dtype, changes && typed) {
        let message = format!(
            "the boxed `{}` has its dtype in its type, so it cannot become {}: box its `AnyDType` form",
            type_name::<L>(),
            dtype::name(kind)
        );
        return Err(Error::new(ErrorKind::DType, message).at(at));
    }
    L::retag(layer, at, cx)
}
