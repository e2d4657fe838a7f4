//! Giving parameters new values.

use rustc_hash::FxHashSet;

use crate::error::{Error, ErrorKind, Result};
use crate::sys::inspect::inspect;
use crate::tensor::Tensor;
use crate::transfer::assign;
use crate::tree::TensorEntry;

/// Copies each of `values` into its parameter, once all are known to fit.
pub(super) fn replace(parameters: &[TensorEntry], values: &[Tensor]) -> Result<()> {
    if parameters.len() != values.len() {
        let (expected, found) = (parameters.len(), values.len());
        let message = format!("expected {expected} tensors, one for each parameter, found {found}");
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    let storages = parameters.iter().map(|row| Ok(row.meta()?.storage));
    let storages = storages.collect::<Result<FxHashSet<_>>>()?;
    let mut writes = Vec::with_capacity(values.len());
    for (row, value) in parameters.iter().zip(values) {
        row.meta()?.expect_writable().map_err(|error| error.at(&row.path))?;
        row.expect_like(value)?;
        let (meta, mut source) = (inspect(value.as_tch())?, value.as_tch().f_detach()?);
        if meta.storage == row.meta()?.storage
            && !meta.hollow
            && source.f_is_set_to(&row.tensor).unwrap_or(false)
        {
            continue;
        }
        // A value on a parameter's memory could be overwritten before its turn.
        if storages.contains(&meta.storage) {
            source = source.f_to_dtype(meta.kind()?, false, true)?;
        }
        writes.push((row, source));
    }
    writes.iter().try_for_each(|(row, source)| assign(&row.tensor, source))
}
