//! Giving parameters new values.

use rustc_hash::FxHashSet;

use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::inventory::Entry;
use crate::sys::inspect::inspect;
use crate::tensor::Tensor;
use crate::transfer::assign;
use crate::tree::Role;

/// Copies each of `values` into its parameter, once all are known to fit.
pub(super) fn replace(parameters: &[Entry], values: &[Tensor]) -> Result<()> {
    if parameters.len() != values.len() {
        let (expected, found) = (parameters.len(), values.len());
        let message = format!("expected {expected} tensors, one for each parameter, found {found}");
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    let storages = parameters.iter().map(|entry| Ok(entry.facts()?.storage));
    let storages = storages.collect::<Result<FxHashSet<_>>>()?;
    let mut writes = Vec::with_capacity(values.len());
    for (entry, value) in parameters.iter().zip(values) {
        check(entry, value).map_err(|error| error.at(&entry.path))?;
        let (facts, mut source) = (inspect(value.as_tch())?, value.as_tch().f_detach()?);
        if source.f_is_set_to(&entry.tensor).unwrap_or(false) {
            continue;
        }
        // A value on a parameter's memory could be overwritten before its turn.
        if storages.contains(&facts.storage) {
            source = source.f_to_dtype(facts.kind()?, false, true)?;
        }
        writes.push((entry, source));
    }
    writes.iter().try_for_each(|(entry, source)| assign(&entry.tensor, source))
}

fn check(entry: &Entry, value: &Tensor) -> Result<()> {
    let (old, new) = (entry.facts()?, inspect(value.as_tch())?);
    old.expect_writable()?;
    let differ = |kind, what, expected: String, found: String| match expected == found {
        true => Ok(()),
        false => Err(Error::new(kind, format!("expected {what} {expected}, found {found}"))),
    };
    let layout = |strided| if strided { "strided" } else { "sparse" }.to_owned();
    differ(ErrorKind::Shape, "shape", format!("{:?}", old.sizes()), format!("{:?}", new.sizes()))?;
    differ(ErrorKind::DType, "dtype", dtype::name(old.kind()?), dtype::name(new.kind()?))?;
    differ(ErrorKind::Invalid, "layout", layout(old.strided), layout(new.strided))?;
    if entry.role == Role::Raw && entry.device.is_cpu() && value.device().is_cpu() {
        return Ok(());
    }
    differ(ErrorKind::Device, "device", entry.device.to_string(), value.device().to_string())
}
