//! tch's layers as trees, as far as their public fields go. The names are `VarStore`'s.

use tch::nn;

use crate::error::Result;
use crate::moves::{Replicate, Rewrite, ToDevice, unchanged};
use crate::tree::{Context, Moves, Path, Rebuild, Tree, Visit, VisitMut};
use crate::{Device, Float};

/// A layer of tch's whose tensors are public.
pub trait Layer: Tree<Moves> + Tree + Sized {
    /// Replaces this layer's public fields with what a move makes of those of `source`.
    fn take_fields(&mut self, source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<()>;
}

macro_rules! layers {
    ($([$($generics:tt)*] $layer:ty { $($field:tt: $name:literal),* } $(and $($plain:ident),*)?;)*) => {$(
        #[allow(unused_variables)]
        impl<M, $($generics)*> Tree<M> for $layer {
            fn walk(&self, at: &Path<'_>, visit: &mut Visit<'_>) -> Result<()> {
                $(Tree::<M>::walk(&self.$field, &at.key($name), visit)?;)*
                Ok(())
            }

            fn walk_mut<'a, 's: 'a>(&'a mut self, at: &Path<'_>, visit: &mut dyn VisitMut<'a, 's>) -> Result<()> where Self: 's {
                visit.submodule(at, self)?;
                $(Tree::<M>::walk_mut(&mut self.$field, &at.key($name), visit)?;)*
                Ok(())
            }
        }

        #[allow(unused_variables)]
        impl<$($generics)*> Layer for $layer {
            fn take_fields(&mut self, source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<()> {
                $(self.$field = Rebuild::rebuild(&source.$field, &at.key($name), cx)?;)*
                $($(self.$plain.clone_from(&source.$plain);)*)?
                Ok(())
            }
        }
    )*};
}

layers! {
    [] nn::Linear { ws: "weight", bs: "bias" };
    [N] nn::Conv<N> { ws: "weight", bs: "bias" };
    [N] nn::ConvTransposeND<N> { ws: "weight", bs: "bias" };
    [] nn::Embedding { ws: "weight" };
    [] nn::LayerNorm { ws: "weight", bs: "bias" } and normalized_shape;
    [] nn::GroupNorm { ws: "weight", bs: "bias" } and num_groups, num_channels;
    [] nn::BatchNorm {
        ws: "weight", bs: "bias", running_mean: "running_mean", running_var: "running_var"
    } and nd;
    [] nn::Id {};
    [] nn::LSTMState { 0: "state" };
    [] nn::GRUState { 0: "state" };
}

/// The types that have no private field, each with a value to fill in.
macro_rules! open {
    ($($layer:ty = $blank:expr;)*) => {$(
        impl Rebuild<Self> for $layer {
            fn rebuild(source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
                let mut layer = $blank;
                layer.take_fields(source, at, cx)?;
                Ok(layer)
            }
        }

        unchanged!([] $layer;);
    )*};
}

open! {
    nn::Linear = nn::Linear { ws: tch::Tensor::new(), bs: None };
    nn::LSTMState = nn::LSTMState(Default::default());
    nn::Id = nn::Id();
    nn::GRUState = nn::GRUState(tch::Tensor::new());
}
