//! Seeds, and each device's random generator.

use tch::Kind;

use super::Tensor;
use crate::deferred;
use crate::device::{AnyDevice, Cpu, Device};
use crate::dtype::Float;
use crate::error::{Error, ErrorKind, Result};
use crate::sealed::Token;
use crate::shape::Dyn;
use crate::shape::length::Length;
use crate::shape::locate::AxisAt;
use crate::sys::{backend, generator};

/// Seeds libtorch's generators on every device. The samples are PyTorch's for the same seed.
///
/// A replica's closure and a prefetched source have generators of their own, and there it seeds those.
pub fn manual_seed(seed: u64) {
    deferred::catch_up();
    generator::seed_all(seed);
}

impl<S: AxisAt<-1>, T: Float, D: Device> Tensor<S, T, D> {
    /// For each row, `count` indices into the last axis, drawn in proportion to the weights there. With
    /// `replacement`, one can be drawn again.
    ///
    /// `count` is a `usize`, or `Const::<N>` to keep it in the type.
    #[track_caller]
    pub fn multinomial<L: Length<Dyn>>(
        &self,
        count: L,
        replacement: bool,
    ) -> Tensor<S::With<L::Out>, i64, D> {
        let count = count.get(Token);
        self.unary("multinomial", |x| -> Result<_> {
            let (classes, mut sizes) = (self.handle.length(-1)?, x.size());
            // Sums in 16 bits would round the later classes away.
            let wide =
                x.f_to_kind(if x.f_kind()? == Kind::Double { Kind::Double } else { Kind::Float })?;
            let rows = wide.f_detach()?.f_reshape([-1, classes])?;
            // Once a row's possible classes are used up, libtorch goes on with those of weight 0.
            if !replacement && count > 1 && rows.numel() > 0 {
                let fewest = rows.f_count_nonzero(1)?.f_min()?.f_int64_value(&[])?;
                if fewest < count {
                    let message = format!(
                        "cannot draw {count} without replacement from {fewest} that have a weight"
                    );
                    return Err(Error::new(ErrorKind::Invalid, message));
                }
            }
            sizes.pop();
            sizes.push(count);
            Ok(rows.f_multinomial(count, replacement)?.f_view(&*sizes)?)
        })
    }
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
