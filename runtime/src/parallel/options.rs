//! `ParallelOptions`: what is divided, over whom, and how gradients travel.

use super::{World, launch};
use crate::error::{Error, ErrorKind, Result};

/// The options of [`DataParallel::new_with`](super::DataParallel::new_with). All ranks must give the same.
///
/// ```
/// use typetorch::{ParallelOptions, nn::Linear, prelude::*};
///
/// let options = ParallelOptions::new().shard_optimizer_state().bf16_buckets();
/// let model = [(); 4].map(|()| Linear::<8, 8, Cpu>::new(Cpu));
/// let parallel = DataParallel::new_with(model, [AnyDevice::Cpu(0), AnyDevice::Cpu(1)], &options)?;
/// assert_eq!(parallel.model().devices().len(), 2);
/// # Ok::<(), typetorch::Error>(())
/// ```
///
/// # Errors
/// Sharding over ranks takes one device in each.
#[derive(Clone, Debug)]
#[must_use]
pub struct ParallelOptions {
    sharding: Sharding,
    within_machines: bool,
    bf16: bool,
    bucket_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sharding {
    None,
    State,
    Stages,
}

impl Default for ParallelOptions {
    fn default() -> Self {
        Self::new()
    }
}

impl ParallelOptions {
    /// Every replica has the whole model.
    pub fn new() -> Self {
        Self {
            sharding: Sharding::None,
            within_machines: false,
            bf16: false,
            bucket_bytes: 16 << 20,
        }
    }

    /// Divides the weights, their gradients and the optimizer's state. A [`Stage`](crate::Stage)'s weights
    /// are gathered while it runs, and any others for the length of a call.
    #[doc(alias("fully_shard", "FSDP", "ZeRO3"))]
    pub fn shard_stages(self) -> Self {
        Self { sharding: Sharding::Stages, ..self }
    }

    /// Divides the optimizer's state and the gradients. It needs no stages: the weights that train are all
    /// gathered at the start of a call.
    #[doc(alias("ZeroRedundancyOptimizer", "ZeRO2"))]
    pub fn shard_optimizer_state(self) -> Self {
        Self { sharding: Sharding::State, ..self }
    }

    /// Shards over the ranks of each machine, or if it has one over its devices. Each machine is then a replica.
    #[doc(alias("HYBRID_SHARD", "HSDP"))]
    pub fn within_machines(self) -> Self {
        Self { within_machines: true, ..self }
    }

    /// Has gradients travel between devices and ranks as `bf16`, and so to 8 significant bits.
    #[doc(alias("bf16_compress_hook", "reduce_dtype"))]
    pub fn bf16_buckets(self) -> Self {
        Self { bf16: true, ..self }
    }

    /// Has tensors travel together up to this many `bytes`, which is 16 MiB by default. Stages of under a
    /// sixteenth of that are gathered with their neighbours.
    #[doc(alias("bucket_cap_mb"))]
    pub fn bucket_size(self, bytes: usize) -> Self {
        Self { bucket_bytes: bytes, ..self }
    }

    /// What they come to for a process with this many `devices`.
    pub(super) fn settle(&self, world: &World, devices: usize) -> Result<Settings> {
        let refuse = |message: &str| Err(Error::new(ErrorKind::Invalid, message));
        let ranks = match (self.sharding, self.within_machines, world.size()) {
            (Sharding::None, true, _) => {
                return refuse("`within_machines` needs `shard_stages` or `shard_optimizer_state`");
            }
            (Sharding::None, ..) | (.., 1) => 1,
            (_, false, size) => size,
            (_, true, size) => match launch::ranks_on_machine()?.map(usize::from) {
                Some(ranks @ 1..)
                    if size % ranks == 0 && world.rank() % ranks == world.local_rank() =>
                {
                    ranks
                }
                _ => {
                    return refuse(
                        "sharding within machines needs equally many ranks on each, as torchrun's \
                     LOCAL_WORLD_SIZE and LOCAL_RANK give them",
                    );
                }
            },
        };
        if ranks > 1 && devices > 1 {
            return refuse(
                "sharding over ranks takes one device in each: start a rank for each device",
            );
        }
        let owners = if self.sharding == Sharding::None { 1 } else { ranks * devices };
        let Self { sharding, bf16, bucket_bytes, .. } = *self;
        Ok(Settings { sharding, ranks, owners, bf16, bucket_bytes })
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub sharding: Sharding,
    /// How many ranks hold one copy of the model between them.
    pub ranks: usize,
    /// How many it is divided over: those, or if there is one its replicas.
    pub owners: usize,
    pub bf16: bool,
    pub bucket_bytes: usize,
}
