//! Layers behind `Box<dyn Trait>`, for `#[typetorch::boxed]`.

use std::any::{TypeId, type_name};

use super::ToDevice;
use crate::device::AnyDevice;
use crate::dtype::{self, AnyDType, Float, bf16, f16};
use crate::error::{Error, ErrorKind, Result};
use crate::tree::{Context, Path};

/// A layer whose type need not change when it moves.
pub trait Boxable: ToDevice<On<AnyDevice> = Self> + 'static {}

impl<L: ToDevice<On<AnyDevice> = L> + 'static> Boxable for L {}

/// Rebuilds a boxed layer as its own type. A cast that would have changed that type is an error,
/// since it would otherwise pass the layer by.
pub fn rebuild_boxed<L: Boxable>(layer: &L, at: &Path<'_>, cx: Context<'_>) -> Result<L> {
    fn changes<L: Boxable, T: Float>(kind: Option<tch::Kind>) -> bool {
        kind == T::KIND && TypeId::of::<L::As<T>>() != TypeId::of::<L>()
    }
    let kind = cx.policy.dtype(at, cx);
    let changes = changes::<L, f16>(kind)
        || changes::<L, bf16>(kind)
        || changes::<L, f32>(kind)
        || changes::<L, f64>(kind);
    let typed = TypeId::of::<L::As<AnyDType>>() != TypeId::of::<L>();
    if let (Some(kind), true) = (kind, changes && typed) {
        let message = format!(
            "the boxed `{}` has its dtype in its type, so it cannot become {}: box its `AnyDType` form",
            type_name::<L>(),
            dtype::name(kind)
        );
        return Err(Error::new(ErrorKind::DType, message).at(at));
    }
    L::rebuild(layer, at, cx)
}
