//! The `Scatter` trait, and the types of shards that can be joined into one batch.

use super::join::{Joiner, ShardSource};
use super::scatter::{Divisible, ScatterTo};
use super::shards::Join;
use crate::device::Device;
use crate::error::Result;
use crate::moves::{Rewrite, ToDevice};
use crate::tree::{Moves, Rebuild, Tree};

/// Splits a batch over devices, and joins the shards again. Every [`ToDevice`] value has it.
///
/// ```
/// use typetorch::prelude::*;
///
/// let x: Tensor<S2<10, 3>, f32, Cpu> = Tensor::randn(Cpu);
/// let shards = x.scatter((Cpu, CpuN::<1>, CpuN::<2>))?;
/// let _: &Tensor<S2<4, 3>, f32, Cpu> = &shards.0;
/// let _: &Tensor<S2<3, 3>, f32, CpuN<2>> = &shards.2;
///
/// let whole: Tensor<S2<10, 3>, f32, Cpu> = shards.gather(Cpu)?;
/// assert_eq!(whole.to_vec(), x.to_vec());
/// # Ok::<(), typetorch::Error>(())
/// ```
///
/// # Errors
/// Fields that disagree on the number of rows, a field whose rows are unclear, and shards that differ
/// in anything but their rows. The error names the field.
pub trait Scatter: Tree<Moves> + Sized {
    /// One shard for each device: a tuple for a tuple of devices, a `Vec` for a list. The first
    /// shards get one row more if the rows do not divide evenly. The gradient flows back.
    fn scatter<Ds: ScatterTo<Self>>(&self, devices: Ds) -> Result<Ds::Shards> {
        devices.shards(self)
    }

    /// Joins a tuple or `Vec` of shards on `device`. The gradient flows back.
    fn gather<D: GatherFrom<Self>>(&self, device: D) -> Result<D::Whole> {
        device.whole(self, ShardSource::Scatter)
    }
}

impl<X: Tree<Moves>> Scatter for X {}

/// A device on which `Shards`, a tuple of up to 8 or a `Vec`, can be joined.
#[diagnostic::on_unimplemented(
    message = "`{Shards}` are not shards of one batch",
    label = "these cannot be gathered on `{Self}`",
    note = "shards, in a tuple or a `Vec`, may differ only in their device and in the length of the batch axis"
)]
pub trait GatherFrom<Shards>: Device {
    /// The joined batch.
    type Whole;

    #[doc(hidden)]
    fn whole(self, shards: &Shards, source: ShardSource) -> Result<Self::Whole>;
}

#[diagnostic::do_not_recommend]
impl<D: Device, X: Divisible<D>> GatherFrom<Vec<X>> for D {
    type Whole = X::Shard;

    fn whole(self, shards: &Vec<X>, source: ShardSource) -> Result<X::Shard> {
        let mut joiner = Joiner::new(self, source);
        shards.iter().try_for_each(|shard| joiner.add(shard))?;
        joiner.finish()
    }
}

#[diagnostic::do_not_recommend]
impl<D: Device, X: ToDevice> GatherFrom<(X,)> for D {
    type Whole = X::On<D>;

    fn whole(self, shards: &(X,), _: ShardSource) -> Result<X::On<D>> {
        shards.0.to_device(self)
    }
}

/// The type of a tuple of shards, end to end on `D`.
pub trait Joined<D> {
    type Out;
}

impl<D, X> Joined<D> for (X,) {
    type Out = X;
}

macro_rules! tuples {
    ($([$($index:tt $shard:ident)*])*) => {$(
        impl<D, A: Rewrite<Join<D>, B>, B, $($shard),*> Joined<D> for (A, B, $($shard,)*)
        where
            (A::Out, $($shard,)*): Joined<D>,
        {
            type Out = <(A::Out, $($shard,)*) as Joined<D>>::Out;
        }

        #[diagnostic::do_not_recommend]
        impl<D: Device, A: Tree<Moves>, B: Tree<Moves>, $($shard: Tree<Moves>),*> GatherFrom<(A, B, $($shard,)*)> for D
        where
            (A, B, $($shard,)*): Joined<D, Out: Rebuild<A> + Rebuild<B> $(+ Rebuild<$shard>)*>,
        {
            type Whole = <(A, B, $($shard,)*) as Joined<D>>::Out;

            fn whole(self, shards: &(A, B, $($shard,)*), source: ShardSource) -> Result<Self::Whole> {
                let mut joiner = Joiner::new(self, source);
                joiner.add::<A>(&shards.0)?;
                joiner.add::<B>(&shards.1)?;
                $(joiner.add::<$shard>(&shards.$index)?;)*
                joiner.finish()
            }
        }
    )*};
}

tuples! {
    []
    [2 C]
    [2 C 3 E]
    [2 C 3 E 4 F]
    [2 C 3 E 4 F 5 G]
    [2 C 3 E 4 F 5 G 6 H]
    [2 C 3 E 4 F 5 G 6 H 7 I]
}
