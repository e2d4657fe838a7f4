//! How the layers' parameters start.

use crate::{Device, Float, Parameter, Shape, StaticDim};

/// The length in the type of the axis `A`.
pub(super) fn length<A: StaticDim>() -> usize {
    const { A::SPEC.size.unwrap() }
}

/// Uniform within `1 / sqrt(fan_in)` of zero, which is what PyTorch's Kaiming call comes to.
#[track_caller]
pub(super) fn by_fan_in<S: Shape, T: Float, D: Device>(
    sizes: &[usize],
    fan_in: usize,
    device: D,
) -> Parameter<S, T, D> {
    let bound = if fan_in == 0 { 0.0 } else { (fan_in as f64).sqrt().recip() };
    Parameter::uniform_sized(sizes, bound, device)
}
