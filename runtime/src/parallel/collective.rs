//! How replicas exchange tensors.

use crate::error::Result;

/// The two exchanges that data parallelism needs. Every process makes the same calls in one order.
pub(super) trait Collective: Send {
    /// Each bucket has a contiguous tensor from each replica in this process. Leaves in the first
    /// their sum over all replicas of all processes.
    fn sum(&mut self, buckets: &[Vec<&tch::Tensor>]) -> Result<()>;

    /// Gives a contiguous host tensor the value that it has in the process `root`.
    fn broadcast(&mut self, tensor: &tch::Tensor, root: usize) -> Result<()>;
}

/// The replicas of a process that runs alone.
pub(super) struct Local;

impl Collective for Local {
    fn sum(&mut self, buckets: &[Vec<&tch::Tensor>]) -> Result<()> {
        for bucket in buckets {
            let mut total = bucket[0].shallow_clone();
            for part in &bucket[1..] {
                drop(total.f_add_(&part.f_to_device(total.device())?)?);
            }
        }
        Ok(())
    }

    fn broadcast(&mut self, _: &tch::Tensor, _: usize) -> Result<()> {
        Ok(())
    }
}

#[cfg(feature = "distributed")]
impl Collective for crate::sys::group::Group {
    fn sum(&mut self, buckets: &[Vec<&tch::Tensor>]) -> Result<()> {
        Local.sum(buckets)?;
        let on_host = buckets.iter().map(|bucket| bucket[0].f_to_device(tch::Device::Cpu));
        let on_host = on_host.collect::<Result<Vec<_>, _>>()?;
        Self::sum(self, &on_host)?;
        // A bucket that is on the host is its own copy, and libtorch then does nothing.
        buckets
            .iter()
            .zip(&on_host)
            .try_for_each(|(bucket, sum)| Ok(bucket[0].shallow_clone().f_copy_(sum)?))
    }

    fn broadcast(&mut self, tensor: &tch::Tensor, root: usize) -> Result<()> {
        Self::broadcast(self, tensor, root)
    }
}
