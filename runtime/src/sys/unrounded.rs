//! The `f32` values that a 16-bit buffer is the rounding of.
//!
//! A running statistic takes steps that 16 bits would round away. So those are taken in `f32`, on values
//! that the buffer's note keeps. An element counts for as long as the buffer still holds its rounding, so
//! it cannot go stale.

use tch::{Kind, Tensor};

use super::inspect::inspect;
use super::note::Note;
use crate::error::Result;

/// Notes that `buffer`, if it is a vector in 16 bits, stands for `values`.
pub(crate) fn remember(buffer: &Tensor, values: &Tensor) -> Result<()> {
    if buffer.dim() == 1 && matches!(buffer.f_kind()?, Kind::Half | Kind::BFloat16) {
        let wide =
            recall(values)?.f_detach()?.f_to_device_(buffer.device(), Kind::Float, false, true)?;
        *Note::of(buffer)?.unrounded() = Some(wide);
    }
    Ok(())
}

/// The values that `buffer` stands for: in `f32` if any are noted, and else its own.
pub(crate) fn recall(buffer: &Tensor) -> Result<Tensor> {
    let noted = inspect(buffer)?.note().map(Note::unrounded);
    match noted
        .as_ref()
        .and_then(|noted| noted.as_ref())
        .filter(|wide| wide.size() == buffer.size())
    {
        Some(wide) => {
            let still_holds = wide.f_to_kind(buffer.f_kind()?)?.f_eq_tensor(buffer)?;
            Ok(wide.f_where_self(&still_holds, &buffer.f_to_kind(Kind::Float)?)?)
        }
        None => Ok(buffer.shallow_clone()),
    }
}
