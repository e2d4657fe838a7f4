//! How ranks exchange tensors.

use crate::error::Result;

/// How the ranks' values of an element become one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reduction {
    Sum,
    Min,
    Max,
}

/// The two exchanges that data parallelism needs. Every process makes the same calls in one order.
pub(super) trait Collective: Send {
    /// Replaces each contiguous tensor with its reduction over all ranks.
    fn reduce(&mut self, tensors: &[(&tch::Tensor, Reduction)]) -> Result<()>;

    /// Gives a vector of bytes on the host the value that it has in the process `root`.
    fn broadcast(&mut self, bytes: &tch::Tensor, root: usize) -> Result<()>;
}

#[cfg(feature = "distributed")]
impl Collective for crate::sys::group::Group {
    fn reduce(&mut self, tensors: &[(&tch::Tensor, Reduction)]) -> Result<()> {
        use crate::sys::group::ReduceOp;

        let on_host = |&(tensor, reduction): &(&tch::Tensor, _)| {
            let operation = match reduction {
                Reduction::Sum => ReduceOp::Sum,
                Reduction::Min => ReduceOp::Min,
                Reduction::Max => ReduceOp::Max,
            };
            Ok((tensor.f_to_device(tch::Device::Cpu)?, operation))
        };
        let on_host = tensors.iter().map(on_host).collect::<Result<Vec<_>>>()?;
        Self::reduce(self, &on_host)?;
        // A tensor that is on the host is its own copy, and libtorch then does nothing.
        let mut pairs = tensors.iter().zip(&on_host);
        pairs.try_for_each(|((tensor, _), (reduced, _))| {
            Ok(tensor.shallow_clone().f_copy_(reduced)?)
        })
    }

    fn broadcast(&mut self, bytes: &tch::Tensor, root: usize) -> Result<()> {
        Self::broadcast(self, bytes, root)
    }
}
