//! Refuses a cast that would make a finite value infinite.

use tch::Kind;

use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{hollow, inspect::inspect, lists};

/// Whether `from` has finite values that are too large for `to`.
pub(crate) fn can_overflow(from: Kind, to: Kind) -> bool {
    let range = |kind| match kind {
        Kind::Half | Kind::ComplexHalf => Some(0),
        Kind::BFloat16 => Some(1),
        Kind::Float | Kind::ComplexFloat => Some(2),
        Kind::Double | Kind::ComplexDouble => Some(3),
        _ => None,
    };
    matches!((range(from), range(to)), (Some(from), Some(to)) if to < from)
}

/// The positions of those `tensors` that have an element which is not finite. If there are none, it
/// waits once for each device and dtype.
pub(crate) fn not_finite(tensors: &[&tch::Tensor]) -> Result<Vec<usize>> {
    let numbers = tensors.iter().map(|tensor| numbers(tensor)).collect::<Result<Vec<_>>>()?;
    let broken = |positions: Vec<usize>, order| {
        let norms = lists::norms(&Vec::from_iter(positions.iter().map(|&at| &numbers[at])), order)?;
        Ok(positions.into_iter().zip(norms).filter(|x| !x.1.is_finite()).map(|x| x.0).collect())
    };
    // On the host a sum of squares is many times quicker than the largest magnitude, but it can overflow.
    broken(broken((0..numbers.len()).collect(), 2.0)?, f64::INFINITY)
}

/// The real numbers that `tensor` holds.
fn numbers(tensor: &tch::Tensor) -> Result<tch::Tensor> {
    let tensor = tensor.f_detach()?;
    let dense = if tensor.is_sparse() { tensor.f_internal_values()? } else { tensor };
    Ok(if dense.is_complex() { dense.f_resolve_conj()?.f_view_as_real()? } else { dense })
}

/// A finite number of `source` that is infinite in `cast`. This is exact, and slow.
fn first_lost(source: &tch::Tensor, cast: &tch::Tensor) -> Result<Option<f64>> {
    let on_host =
        |tensor| super::strided::copy_to(&tensor, crate::AnyDevice::Cpu(0), tensor.f_kind()?);
    let (before, after) = (on_host(numbers(source)?)?, on_host(numbers(cast)?)?);
    let lost = before.f_masked_select(&before.f_isfinite()?.f_logical_and(&after.f_isinf()?)?)?;
    Ok((lost.numel() > 0).then(|| lost.f_double_value(&[0])).transpose()?)
}

/// A finite number of `values` that a cast to `to` would make infinite.
pub(crate) fn overflowing(values: &tch::Tensor, to: Kind) -> Result<Option<f64>> {
    if !can_overflow(values.f_kind()?, to) || values.numel() == 0 {
        return Ok(None);
    }
    let values = &hollow::readable(values)?;
    let (least, greatest) = numbers(values)?.f_aminmax(None, false)?;
    let ends = tch::Tensor::f_stack(&[least, greatest], 0)?.f_to_kind(to)?;
    if ends.f_isfinite()?.f_all()?.f_int64_value(&[])? == 1 {
        return Ok(None);
    }
    first_lost(values, &values.f_detach()?.f_to_kind(to)?)
}

/// Fails if `cast` is infinite where `source` is finite.
pub(super) fn expect_in_range(source: &tch::Tensor, cast: &tch::Tensor) -> Result<()> {
    let Some(value) = first_lost(source, cast)? else { return Ok(()) };
    let kind = dtype::name(inspect(cast)?.kind()?);
    let message = format!(
        "it holds {value:e}, which is too large for {kind}: keep this field in a wider dtype, or \
         clamp it first"
    );
    Err(Error::new(ErrorKind::DType, message))
}
