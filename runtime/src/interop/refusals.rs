//! The compile errors for what tch does not let anyone see or rebuild.

use tch::nn;

use crate::error::Result;
use crate::tree::field::{Probe, Refused};
use crate::tree::{Context, Moves, Names, Path, Retag};

#[diagnostic::on_unimplemented(
    message = "tch keeps the configuration of `{Self}` private, so a move cannot rebuild it",
    label = "its weights can be named, saved and trained, but not moved",
    note = "write `use typetorch::interop::nn` for `use tch::nn`: it has the same types and functions, and its layers move"
)]
pub trait PublicConfiguration {}

macro_rules! private_configuration {
    ($([$($generics:tt)*] $layer:ty;)*) => {$(
        impl<Source: PublicConfiguration, $($generics)*> Retag<Source> for $layer {
            fn retag(_: &Source, _: &Path<'_>, _: Context<'_>) -> Result<Self> {
                unreachable!("no type has the bound")
            }
        }
    )*};
}

private_configuration! {
    [N] nn::Conv<N>; [N] nn::ConvTransposeND<N>;
    [] nn::BatchNorm; [] nn::Embedding; [] nn::GroupNorm; [] nn::LayerNorm;
}

#[diagnostic::on_unimplemented(
    message = "tch keeps the weights of `{Self}` private, so they would be left behind",
    label = "typetorch cannot see inside this",
    note = "hold the weights in a `Vec<tch::Tensor>`, and call `tch::Tensor::lstm` or `gru` with them"
)]
pub trait PublicWeights {}

#[diagnostic::on_unimplemented(
    message = "`{Self}` hides its layers, so their weights would be left behind",
    label = "typetorch cannot see inside this",
    note = "make each layer a field, or an item of a `Vec`, and call them in `forward`"
)]
pub trait PublicLayers {}

#[diagnostic::on_unimplemented(
    message = "`{Self}` holds tensors that a move would not replace",
    label = "this cannot be part of a derived model",
    note = "keep it outside the struct: `Parameters` saves and loads a model, and `typetorch::optim` trains it"
)]
pub trait PartOfModel {}

/// Gives a field of each type its own error in place of the one for a missing derive.
macro_rules! hidden {
    ($($bound:ident: $($type:ty),*;)*) => {$($(
        hidden!(@probe $bound, $type, Moves);
        hidden!(@probe $bound, $type, Names);
    )*)*};
    (@probe $bound:ident, $type:ty, $mode:ty) => {
        impl Probe<$mode, $type> {
            // The binder makes rustc check the bound where it is called, not here.
            #[doc(hidden)]
            pub fn access(&self) -> Refused
            where
                for<'any> $type: $bound,
            {
                Refused
            }
        }
    };
}

hidden! {
    PublicWeights: nn::LSTM, nn::GRU;
    PublicLayers: nn::Sequential, nn::SequentialT, nn::Func<'static>, nn::FuncT<'static>;
    PartOfModel: nn::VarStore, nn::Optimizer, tch::CModule, tch::TrainableCModule;
}
