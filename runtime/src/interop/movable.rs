//! A tch layer together with the configuration that tch keeps private.

use std::ops::{Deref, DerefMut};
use std::{fmt, sync::Arc};

use tch::nn::{self, Module, ModuleT, VarStore};

use super::layers::Layer;
use crate::error::Result;
use crate::moves::{Replicate, Rewrite, ToDevice, unchanged};
use crate::tree::{Context, Path, Rebuild, Tree, walks};
use crate::{Device, Float};

/// Makes a layer with the right configuration and the smallest tensors, and draws no random number.
type Blank<L> = dyn Fn(nn::Path<'_>) -> L + Send + Sync;

/// One of tch's own layers that can be moved, because it remembers how it was configured.
///
/// The functions in [`interop::nn`](super::nn) make it. It dereferences to the layer.
pub struct Movable<L> {
    layer: L,
    blank: Arc<Blank<L>>,
}

impl<L> Movable<L> {
    pub(super) fn new(layer: L, blank: impl Fn(nn::Path<'_>) -> L + Send + Sync + 'static) -> Self {
        Self { layer, blank: Arc::new(blank) }
    }

    /// The layer, as tch's own type.
    pub fn into_inner(self) -> L {
        self.layer
    }
}

impl<L> Deref for Movable<L> {
    type Target = L;

    fn deref(&self) -> &L {
        &self.layer
    }
}

/// For the public fields. A move gives the layer the configuration that it was made with.
impl<L> DerefMut for Movable<L> {
    fn deref_mut(&mut self) -> &mut L {
        &mut self.layer
    }
}

impl<L: fmt::Debug> fmt::Debug for Movable<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layer.fmt(f)
    }
}

impl<M, L: Tree<M> + Tree> Tree<M> for Movable<L> {
    walks! {
        |self, at, visit|
        Tree::<M>::walk(&self.layer, at, visit),
        {
            visit.submodule(at, self)?;
            Tree::<M>::walk_mut(&mut self.layer, at, visit)
        }
    }
}

impl<L: Layer> Rebuild<Self> for Movable<L> {
    fn rebuild(source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        let mut layer = (source.blank)(VarStore::new(tch::Device::Cpu).root());
        layer.take_fields(source, at, cx)?;
        Ok(Self { layer, blank: Arc::clone(&source.blank) })
    }
}

unchanged!([L: Layer,] Movable<L>;);

macro_rules! modules {
    ($($layer:ident)*) => {$(
        impl Module for Movable<nn::$layer> {
            fn forward(&self, xs: &tch::Tensor) -> tch::Tensor {
                self.layer.forward(xs)
            }
        }
    )*};
}
modules!(Conv1D Conv2D Conv3D ConvTranspose1D ConvTranspose2D ConvTranspose3D Embedding GroupNorm LayerNorm);

impl ModuleT for Movable<nn::BatchNorm> {
    fn forward_t(&self, xs: &tch::Tensor, train: bool) -> tch::Tensor {
        self.layer.forward_t(xs, train)
    }
}
