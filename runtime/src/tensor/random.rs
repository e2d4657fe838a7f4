//! Seeds, and each device's random generator.

use super::Tensor;
use crate::deferred;
use crate::device::{AnyDevice, Cpu, Device};
use crate::error::{Error, ErrorKind, Result};
use crate::shape::Dyn;
use crate::sys::{backend, generator};

/// Seeds libtorch's generators on every device. The samples are PyTorch's for the same seed.
///
/// A replica's closure and a prefetched source have generators of their own, and there it seeds those.
pub fn manual_seed(seed: u64) {
    deferred::catch_up();
    generator::seed_all(seed);
}

/// The generator that a device's random tensors and dropout masks come from. The logical CPU
/// devices share one, and so do all threads but those of replicas and of prefetching.
///
/// ```
/// use typetorch::{Generator, prelude::*};
///
/// let generator = Generator::of(Cpu)?;
/// let state = generator.state()?;
/// let first = Tensor::<S1<3>, f32, _>::rand(Cpu);
/// generator.set_state(&state)?;
/// assert!(first.equal(&first.rand_like()));
/// # Ok::<(), typetorch::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Generator(AnyDevice);

impl Generator {
    /// The generator of `device`, or an error if that is missing.
    pub fn of(device: impl Device) -> Result<Self> {
        backend::require(device.to_any())?;
        Ok(Self(device.to_any()))
    }

    /// Starts this generator from `seed`, and leaves other devices' as they are.
    pub fn manual_seed(self, seed: u64) -> Result<()> {
        deferred::catch_up();
        generator::set_seed(self.0, seed)
    }

    /// The seed that it started from.
    pub fn initial_seed(self) -> Result<u64> {
        generator::seed(self.0)
    }

    /// Where it is now, in the bytes of PyTorch's `get_rng_state`.
    #[doc(alias("get_rng_state"))]
    pub fn state(self) -> Result<Tensor<(Dyn,), u8, Cpu>> {
        deferred::catch_up();
        Tensor::from_tch(generator::state(self.0)?)
    }

    /// Goes back to a [`state`](Self::state). That of another kind of device is an error.
    #[doc(alias("set_rng_state"))]
    pub fn set_state(self, state: &Tensor<(Dyn,), u8, Cpu>) -> Result<()> {
        deferred::catch_up();
        generator::set_state(self.0, &state.as_tch().f_contiguous()?).map_err(|error| {
            let message = format!("this is no state of the generator of {}: {error}", self.0);
            Error::new(ErrorKind::Invalid, message)
        })
    }
}
