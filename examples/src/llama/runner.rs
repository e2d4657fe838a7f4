//! Computes a batch's gradient, on replicas, which may be sharded, or on one model that is spread over devices.

use anyhow::{Result, ensure};
use typetorch::optim::LossScaler;
use typetorch::prelude::*;

use super::{AnyLlama, Tokens};

/// What a fine-tune runs on.
pub enum Hardware<'a> {
    /// Each of these devices has the whole model, and a share of each batch.
    Replicas(&'a [AnyDevice]),
    /// The same, but that the model is divided over them, or under torchrun over the ranks.
    Sharded(&'a [AnyDevice]),
    /// The model's stages are spread within these budgets.
    Spread(&'a Budgets),
}

pub(super) enum Runner {
    Replicas(Box<DataParallel<AnyLlama>>),
    Spread(Box<(AnyLlama, Plan)>),
}

impl Runner {
    /// For batches of this `shape`.
    pub fn new(
        mut model: AnyLlama,
        hardware: Hardware<'_>,
        shape: [usize; 2],
        recompute: bool,
    ) -> Result<Self> {
        model.recompute_stages(recompute)?;
        Ok(match hardware {
            Hardware::Replicas(devices) => {
                Self::Replicas(DataParallel::new(model, devices)?.into())
            }
            Hardware::Sharded(devices) => {
                let options = ParallelOptions::new().shard_stages();
                Self::Replicas(DataParallel::new_with(model, devices, &options)?.into())
            }
            Hardware::Spread(budgets) => {
                ensure!(
                    World::join()?.size() == 1,
                    "--spread is for one process, not for torchrun"
                );
                let plan = model.spread_to_train(budgets, shape, !recompute)?;
                Self::Spread((model, plan).into())
            }
        })
    }

    pub fn plan(&self) -> Option<&Plan> {
        if let Self::Spread(spread) = self { Some(&spread.1) } else { None }
    }

    pub fn model(&self) -> &AnyLlama {
        match self {
            Self::Replicas(parallel) => parallel.model(),
            Self::Spread(spread) => &spread.0,
        }
    }

    pub fn model_mut(&mut self) -> &mut AnyLlama {
        match self {
            Self::Replicas(parallel) => parallel.model_mut(),
            Self::Spread(spread) => &mut spread.0,
        }
    }

    /// Leaves the gradient of the whole job's `rows` in the model, and returns their loss.
    pub fn backward(&mut self, rows: &Tokens<AnyDevice>, scaler: &LossScaler) -> Result<f64> {
        let Self::Replicas(parallel) = self else {
            self.model_mut().clear_gradients();
            let loss = self.model().loss(rows)?;
            return Ok(scaler.backward(&loss).map(|()| loss.item().into())?);
        };
        Ok(parallel.backward(&parallel.world().shard(rows)?, |_, model, rows| {
            Ok(Loss::mean(model.loss(&rows)?, rows.numel()).scaled(scaler))
        })?)
    }
}
