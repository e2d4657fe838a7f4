//! Random initial values, which `Checkpoint::build` does not pay for.

use crate::deferred::{self, Distribution};
use crate::device::Device;
use crate::dtype::{self, Float};
use crate::shape::length::saturate;
use crate::shape::{Shape, StaticShape};
use crate::sys::backend;
use crate::sys::inspect::Dims;
use crate::tensor::Parameter;
use crate::tensor::Tensor;

impl<S: Shape, T: Float, D: Device> Parameter<S, T, D> {
    /// Uniform samples from `-bound` up to `bound`, as PyTorch's `init.uniform_` draws them.
    #[track_caller]
    pub fn uniform(bound: f64, device: D) -> Self
    where
        S: StaticShape,
    {
        Self::uniform_sized(static_sizes::<S>(), bound, device)
    }

    /// As [`uniform`](Self::uniform), given the length of every axis.
    ///
    /// # Panics
    /// If the sizes are not this shape's, the device is missing or memory runs out.
    #[track_caller]
    pub fn uniform_sized(sizes: impl AsRef<[usize]>, bound: f64, device: D) -> Self {
        Self::random(sizes.as_ref(), device, Distribution::Uniform { low: -bound, high: bound })
    }

    /// Normal samples around 0, as PyTorch's `init.normal_` draws them.
    #[track_caller]
    pub fn normal(std: f64, device: D) -> Self
    where
        S: StaticShape,
    {
        Self::normal_sized(static_sizes::<S>(), std, device)
    }

    /// As [`normal`](Self::normal), given the length of every axis.
    ///
    /// # Panics
    /// If the sizes are not this shape's, the device is missing or memory runs out.
    #[track_caller]
    pub fn normal_sized(sizes: impl AsRef<[usize]>, std: f64, device: D) -> Self {
        Self::random(sizes.as_ref(), device, Distribution::Normal { std })
    }

    #[track_caller]
    fn random(sizes: &[usize], device: D, distribution: Distribution) -> Self {
        let sizes: Dims = sizes.iter().copied().map(saturate).collect();
        let make = || {
            backend::require(device.to_any())?;
            let options = (dtype::kind_of::<T>(), device.to_any().into());
            let leaf =
                deferred::random(distribution, &sizes, options)?.f_set_requires_grad(true)?;
            Tensor::from_tch_on(leaf, device)
        };
        match make() {
            Ok(tensor) => Self { tensor },
            Err(error) => panic!("{error}, in a new parameter of {sizes:?} on {}", device.to_any()),
        }
    }
}

fn static_sizes<S: StaticShape>() -> Vec<usize> {
    S::AXES.unwrap_or_default().iter().filter_map(|axis| axis.size).collect()
}
