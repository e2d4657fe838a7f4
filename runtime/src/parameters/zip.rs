//! Updates one value in place from another with the same paths.

use rustc_hash::{FxHashMap, FxHashSet};
use tch::Kind;

use crate::dtype::{self, bf16, f16};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::{autograd::recording, inspect::inspect, number};
use crate::tensor::Tensor;
use crate::transfer::{Copying, Request, assign, overflowing, transfer};
use crate::tree::Row;

/// Calls `update` with each tensor of `own` and its counterpart in `other`, as `zip_tensors` says.
pub(super) fn zip(
    own: &[Row],
    other: &[Row],
    update: &mut dyn FnMut(&str, &mut Tensor, &Tensor) -> Result<()>,
) -> Result<()> {
    let read: FxHashSet<_> =
        other.iter().map(|row| Ok(row.meta()?.memory())).collect::<Result<_>>()?;
    let mut postponed = Vec::new();
    let mut update_one = |(own, other): (&Row, &Row)| {
        let meta = own.meta()?;
        let (kind, mut theirs) = (meta.kind()?, other.tensor());
        if (other.device, other.meta()?.kind()?) != (own.device, kind) {
            let dtype = Some(kind).filter(|&kind| dtype::has_gradients(kind));
            theirs = transfer(
                &theirs,
                Request { dtype, detached: true, ..Request::to(own.device, Copying::IfNeeded) },
            )?;
        }
        // Elements that are read or written again under another path must keep their values until then.
        let repeats = own.shares_storage || !meta.dense || read.contains(&meta.memory());
        let values = if repeats {
            own.tensor.f_to_dtype(kind, false, true)?
        } else {
            own.tensor.f_detach()?
        };
        let (id, mut value) =
            (inspect(&values)?.id, Tensor::assume(values.shallow_clone(), own.device));
        update(&own.path, &mut value, &theirs)?;
        let replaced = inspect(value.as_tch())?.id != id;
        if replaced || repeats {
            own.expect_like(&value)?;
        }
        match repeats {
            true => postponed.push((own.tensor.shallow_clone(), value)),
            false if replaced => assign(&own.tensor, value.as_tch())?,
            false => {}
        }
        Ok(())
    };
    let pairs = pair(own, other)?;
    recording(false, || {
        pairs
            .into_iter()
            .try_for_each(|pair| update_one(pair).map_err(|error: Error| error.at(&pair.0.path)))
    })?;
    postponed.iter().try_for_each(|(tensor, value)| assign(tensor, value.as_tch()))
}

pub(super) fn lerp(own: &[Row], other: &[Row], weight: f64) -> Result<()> {
    if !weight.is_finite() {
        return Err(Error::new(
            ErrorKind::Invalid,
            format!("the weight must be finite, but is {weight}"),
        ));
    }
    for row in own.iter().filter(|row| row.is_saved() && weight != 0.0) {
        let precision: f64 = match row.meta()?.kind()? {
            Kind::Half => f16::EPSILON.into(),
            Kind::BFloat16 => bf16::EPSILON.into(),
            _ => continue,
        };
        if weight.abs() < 4.0 * precision {
            let message =
                format!("16 bits would round away most steps of {weight}: keep the average in f32");
            return Err(Error::new(ErrorKind::DType, message).at(&row.path));
        }
    }
    zip(own, other, &mut |_, own, other| match dtype::has_gradients(own.dtype()) {
        _ if weight == 0.0 => Ok(()),
        true if weight != 1.0 => {
            number::lerp_in_place(own.as_tch(), other.as_tch(), weight.into()).map(drop)
        }
        _ => assign(own.as_tch(), other.as_tch()),
    })
}

/// Each distinct saved tensor of `own` with its counterpart, or the first difference between the two.
fn pair<'r>(own: &'r [Row], other: &'r [Row]) -> Result<Vec<(&'r Row, &'r Row)>> {
    let by_path = |rows: &'r [Row]| {
        let mut by_path = FxHashMap::default();
        let repeated =
            rows.iter().find(|row| row.is_saved() && by_path.insert(&*row.path, *row).is_some());
        repeated.map_or(Ok(by_path), |row| Err(row.repeated_path()))
    };
    let (ours, theirs, mut pairs) = (by_path(own)?, by_path(other)?, Vec::new());
    let lacks = |row: &Row, who: &str| {
        Error::new(ErrorKind::Shape, format!("{who} has no such tensor")).at(&row.path)
    };
    for position in 0..own.len().max(other.len()) {
        if let Some(row) = own.get(position).filter(|row| row.is_saved()) {
            let &counterpart =
                theirs.get(&*row.path).ok_or_else(|| lacks(row, "the other value"))?;
            let first = row.tie.and_then(|first| theirs.get(&*own[first].path));
            compare(row, counterpart, first.copied()).map_err(|error| error.at(&row.path))?;
            pairs.extend(first.is_none().then_some((row, counterpart)));
        }
        if let Some(row) =
            other.get(position).filter(|row| row.is_saved() && !ours.contains_key(&*row.path))
        {
            return Err(lacks(row, "the value to update"));
        }
    }
    Ok(pairs)
}

/// `first` is the counterpart of the tensor that `own` is tied to, if it is.
fn compare(own: &Row, other: &Row, first: Option<&Row>) -> Result<()> {
    let (a, b) = (own.meta()?, other.meta()?);
    let (kind, other_kind) = (a.kind()?, b.kind()?);
    let differ = |error, a: String, b: String| {
        Err(Error::new(error, format!("it is {a} here, and {b} in the other value")))
    };
    if a.sizes() != b.sizes() {
        differ(ErrorKind::Shape, format!("{:?}", a.sizes()), format!("{:?}", b.sizes()))
    } else if kind != other_kind && !(dtype::is_float(kind) && dtype::is_float(other_kind)) {
        differ(ErrorKind::DType, dtype::name(kind), dtype::name(other_kind))
    } else if let Some(value) = overflowing(&other.tensor, kind)? {
        differ(
            ErrorKind::DType,
            dtype::name(kind),
            format!("holds {value:e}, which would overflow,"),
        )
    } else if let Some(first) = first.filter(|first| first.meta().is_ok_and(|meta| meta.id != b.id))
    {
        differ(ErrorKind::Tie, format!("tied to `{}`", first.path), "not".into())
    } else {
        a.expect_writable()
    }
}
