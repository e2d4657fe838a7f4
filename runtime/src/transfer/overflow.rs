//! Refuses a cast that would make a finite value infinite.

use rustc_hash::FxHashMap;
use tch::Kind;

use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::tensors::largest_magnitudes;
use crate::sys::{hollow, inspect::inspect};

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

/// The positions of those `tensors` that have an element which is not finite. It waits once for
/// each device and dtype.
pub(crate) fn not_finite(tensors: &[tch::Tensor]) -> Result<Vec<usize>> {
    let mut groups = FxHashMap::<_, (Vec<usize>, Vec<_>)>::default();
    for (position, tensor) in tensors.iter().enumerate().filter(|(_, x)| x.numel() > 0) {
        let (positions, members) = groups.entry((tensor.device(), tensor.f_kind()?)).or_default();
        positions.push(position);
        members.push(tensor);
    }
    let mut found = Vec::new();
    for (positions, members) in groups.into_values() {
        let largest = Vec::<f64>::try_from(largest_magnitudes(&members)?.f_to(tch::Device::Cpu)?)?;
        found.extend(positions.into_iter().zip(largest).filter(|x| !x.1.is_finite()).map(|x| x.0));
    }
    found.sort_unstable();
    Ok(found)
}

/// The real numbers that `tensor` holds.
pub(crate) fn numbers(tensor: &tch::Tensor) -> Result<tch::Tensor> {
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
