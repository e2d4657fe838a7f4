//! Random initial values, which `Checkpoint::build` does not pay for.

use crate::deferred::{self, Distribution};
use crate::device::Device;
use crate::dtype::Float;
use crate::shape::{Shape, StaticShape};
use crate::tensor::make::{dims, static_sizes};
use crate::tensor::{Parameter, Tensor};

impl<S: Shape, T: Float, D: Device> Parameter<S, T, D> {
    /// Uniform samples from `-bound` up to `bound`, as PyTorch's `init.uniform_` draws them.
    #[track_caller]
    pub fn uniform(bound: f64, device: D) -> Self
    where
        S: StaticShape,
    {
        Self::random(
            static_sizes::<S>(),
            device,
            Distribution::Uniform { low: -bound, high: bound },
        )
    }

    /// As [`uniform`](Self::uniform), given the length of every axis.
    ///
    /// # Panics
    /// If the sizes are not this shape's, the device is missing or memory runs out.
    #[track_caller]
    pub fn uniform_sized(sizes: impl AsRef<[usize]>, bound: f64, device: D) -> Self {
        Self::random(&dims(sizes), device, Distribution::Uniform { low: -bound, high: bound })
    }

    /// Normal samples around 0, as PyTorch's `init.normal_` draws them.
    #[track_caller]
    pub fn normal(std: f64, device: D) -> Self
    where
        S: StaticShape,
    {
        Self::random(static_sizes::<S>(), device, Distribution::Normal { std })
    }

    /// As [`normal`](Self::normal), given the length of every axis.
    ///
    /// # Panics
    /// If the sizes are not this shape's, the device is missing or memory runs out.
    #[track_caller]
    pub fn normal_sized(sizes: impl AsRef<[usize]>, std: f64, device: D) -> Self {
        Self::random(&dims(sizes), device, Distribution::Normal { std })
    }

    #[track_caller]
    fn random(sizes: &[i64], device: D, distribution: Distribution) -> Self {
        let draw = |sizes: &[i64], place| {
            deferred::random(distribution, sizes, place)?.f_set_requires_grad(true)
        };
        match Tensor::fresh("Parameter", sizes, device, draw) {
            Ok(tensor) => Self { tensor },
            Err(error) => panic!("{error}"),
        }
    }
}
