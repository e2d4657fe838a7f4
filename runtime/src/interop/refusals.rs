//! The compile errors for what tch does not let anyone see or rebuild.

use tch::nn;

use crate::error::Result;
use crate::tree::field::{Foreign, Refused};
use crate::tree::{Context, Path, Rebuild};

#[diagnostic::on_unimplemented(
    message = "tch keeps the configuration of `{Layer}` private, so a move cannot rebuild it",
    label = "its weights can be named, saved and trained, but not moved",
    note = "write `use typetorch::interop::nn` for `use tch::nn`: it has the same types and functions, and its layers move"
)]
pub trait PublicConfiguration<Layer> {}

macro_rules! private_configuration {
    ($([$($generics:tt)*] $layer:ty;)*) => {$(
        // With the bound on the layer itself, rustc would print `Rebuild`'s message.
        impl<Source, $($generics)*> Rebuild<Source> for $layer
        where
            (): PublicConfiguration<Source>,
        {
            fn rebuild(_: &Source, _: &Path<'_>, _: Context<'_>) -> Result<Self> {
                unreachable!("no type has the bound")
            }
        }
    )*};
}

private_configuration! {
    [N] nn::Conv<N>; [N] nn::ConvTransposeND<N>;
    [] nn::BatchNorm; [] nn::Embedding; [] nn::GroupNorm; [] nn::LayerNorm;
}

/// A type whose tensors tch hides, alone or in a container.
pub trait Hidden {}

impl Hidden for nn::LSTM {}
impl Hidden for nn::GRU {}
impl Hidden for nn::Sequential {}
impl Hidden for nn::SequentialT {}
impl Hidden for nn::Func<'_> {}
impl Hidden for nn::FuncT<'_> {}
impl Hidden for nn::VarStore {}
impl Hidden for nn::Optimizer {}
impl Hidden for super::nn::Optimizer {}
impl Hidden for tch::CModule {}
impl Hidden for tch::TrainableCModule {}
impl<T: Hidden> Hidden for Vec<T> {}
impl<T: Hidden> Hidden for Option<T> {}
impl<T: Hidden> Hidden for Box<T> {}

#[diagnostic::on_unimplemented(
    message = "tch keeps the tensors in `{Self}` private, so they would be left behind",
    label = "typetorch cannot see inside this",
    note = "for a `Sequential` or a `Func`, make each layer a field or an item of a `Vec`",
    note = "for an `LSTM` or a `GRU`, hold the weights in a `Vec<tch::Tensor>` and call `Tensor::lstm` or `gru`",
    note = "keep a `VarStore`, an `Optimizer` or a `CModule` outside the struct"
)]
pub trait PublicTensors {}

impl<H: Hidden> Foreign<H> {
    pub fn access<T: PublicTensors>(&self, _: &T) -> Refused {
        Refused
    }
}
