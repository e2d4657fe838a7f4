//! Updates one value in place from another with the same paths.

use rustc_hash::{FxHashMap, FxHashSet};
use tch::Kind;

use crate::dtype::{self, bf16, f16};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::inspect::{Id, TensorMeta, inspect};
use crate::sys::{autograd::recording, lists, number};
use crate::tensor::Tensor;
use crate::transfer::{
    Copying, Request, assign, assign_together, not_finite, overflowing, transfer,
};
use crate::tree::{TensorEntry, repeated_path};

/// Calls `update` with each tensor of `own` and its counterpart in `other`, as `zip_tensors` says.
pub(super) fn zip(
    own: &[TensorEntry],
    other: &[TensorEntry],
    update: &mut dyn FnMut(&str, &mut Tensor, &Tensor) -> Result<()>,
) -> Result<()> {
    update_each(pair(own, other)?, &memories(other), update)
}

type Pair<'r> = (&'r TensorEntry, &'r TensorEntry);

fn memories(rows: &[TensorEntry]) -> FxHashSet<Id> {
    rows.iter().map(|row| row.memory).collect()
}

/// Whether elements of `own` are read or written again under another path, and so must keep their values
/// until then. The other value is in the memories `read`.
fn is_shared(own: &TensorEntry, meta: &TensorMeta<'_>, read: &FxHashSet<Id>) -> bool {
    meta.strided && (own.shares_storage || !meta.dense || read.contains(&own.memory))
}

fn update_each(
    pairs: Vec<Pair<'_>>,
    read: &FxHashSet<Id>,
    update: &mut dyn FnMut(&str, &mut Tensor, &Tensor) -> Result<()>,
) -> Result<()> {
    let mut postponed = Vec::new();
    for (own, other) in pairs {
        let mut update_one = || {
            // Two models that are sharded alike have such a pair on another rank.
            if own.meta()?.is_elsewhere() && other.meta()?.is_elsewhere() {
                return Ok(());
            }
            crate::outline::make_writable(&own.tensor)?;
            let (meta, mut theirs) = (own.meta()?, other.readable()?);
            let kind = meta.kind()?;
            if (other.device, theirs.dtype()) != (own.device, kind) {
                let dtype = Some(kind).filter(|&kind| dtype::has_gradients(kind));
                let request = Request::to(own.device, Copying::IfNeeded);
                theirs = transfer(&theirs, Request { dtype, detached: true, ..request })?;
            }
            if is_shared(own, &meta, read) {
                let mut value =
                    Tensor::assume(own.tensor.f_to_dtype(kind, false, true)?, own.device);
                update(&own.path, &mut value, &theirs).and_then(|()| own.expect_like(&value))?;
                postponed.push((&*own.path, own.tensor.shallow_clone(), value.into_tch()));
                return Ok(());
            }
            let mut value = own.value();
            update(&own.path, &mut value, &theirs)?;
            if inspect(value.as_tch())?.id == meta.id {
                return Ok(());
            }
            own.expect_like(&value).and_then(|()| assign(&own.tensor, value.as_tch()))
        };
        recording(false, &mut update_one).map_err(|error| error.at(&own.path))?;
    }
    assign_together(&postponed)
}

pub(super) fn lerp(own: &[TensorEntry], other: &[TensorEntry], weight: f64) -> Result<()> {
    if !weight.is_finite() {
        return Err(Error::new(
            ErrorKind::Invalid,
            format!("the weight must be finite, but is {weight}"),
        ));
    }
    for row in own.iter().filter(|row| row.is_saved() && weight != 0.0) {
        let precision: f64 = match row.tensor.f_kind()? {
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
    let (mut pairs, read) = (pair(own, other)?, memories(other));
    if weight != 0.0 && weight != 1.0 {
        pairs = lerp_together(pairs, &read, weight)?;
    }
    update_each(pairs, &read, &mut |_, own, other| match dtype::has_gradients(own.dtype()) {
        _ if weight == 0.0 => Ok(()),
        true if weight != 1.0 => lerp_tensor(own.as_tch(), other.as_tch(), weight),
        _ => assign(own.as_tch(), other.as_tch()),
    })
}

/// Updates in one batch the pairs that need no copy and have no infinity. Returns the others.
fn lerp_together<'r>(
    pairs: Vec<Pair<'r>>,
    read: &FxHashSet<Id>,
    weight: f64,
) -> Result<Vec<Pair<'r>>> {
    let (mut plain, mut unchecked, mut others) = (Vec::new(), Vec::new(), Vec::new());
    for pair @ (own, other) in pairs {
        let (a, b) = (own.meta()?, other.meta()?);
        let is_alike = (a.kind()?, a.device()?) == (b.kind()?, b.device()?);
        let is_there = a.strided && b.strided && !a.hollow && !b.hollow;
        match is_alike && is_there && dtype::is_float(a.kind()?) && !is_shared(own, &a, read) {
            true if b.trainable => plain.push(pair),
            true => unchecked.push(pair),
            false => others.push(pair),
        }
    }
    let both = Vec::from_iter(unchecked.iter().flat_map(|(a, b)| [&*a.tensor, &*b.tensor]));
    let infinite = FxHashSet::from_iter(not_finite(&both)?.into_iter().map(|at| at / 2));
    for (position, pair) in unchecked.into_iter().enumerate() {
        if infinite.contains(&position) { &mut others } else { &mut plain }.push(pair);
    }
    let (own, ends): (Vec<_>, Vec<_>) = plain.iter().map(|(a, b)| (&*a.tensor, &*b.tensor)).unzip();
    own.iter().chain(&ends).for_each(|tensor| crate::deferred::before_use(tensor));
    lists::lerp(&own, &ends, weight).map(|()| others)
}

fn lerp_tensor(own: &tch::Tensor, other: &tch::Tensor, weight: f64) -> Result<()> {
    // libtorch's formula makes NaN of an infinity, which a mask has and a weight that trains has not.
    if other.requires_grad() || not_finite(&[own, other])?.is_empty() {
        return number::lerp_in_place(own, other, weight.into()).map(drop);
    }
    let infinite = own.f_isinf()?.f_logical_or(&other.f_isinf()?)?;
    let mixed =
        number::mul(own, (1.0 - weight).into())?.f_add(&number::mul(other, weight.into())?)?;
    assign(own, &mixed.f_where_self(&infinite, &number::lerp_in_place(own, other, weight.into())?)?)
}

/// Each distinct saved tensor of `own` with its counterpart, or the first difference between the two.
fn pair<'r>(own: &'r [TensorEntry], other: &'r [TensorEntry]) -> Result<Vec<Pair<'r>>> {
    let by_path = |rows: &'r [TensorEntry]| {
        let mut by_path = FxHashMap::with_capacity_and_hasher(rows.len(), Default::default());
        let repeated =
            rows.iter().find(|row| row.is_saved() && by_path.insert(&*row.path, *row).is_some());
        repeated.map_or(Ok(by_path), |row| Err(repeated_path(&row.path)))
    };
    let is_alike =
        |(a, b): (&TensorEntry, &TensorEntry)| (&a.path, a.is_saved()) == (&b.path, b.is_saved());
    // Two values of one type need no search.
    let are_aligned = own.len() == other.len() && own.iter().zip(other).all(is_alike);
    let (ours, theirs) = (by_path(own)?, by_path(if are_aligned { &[] } else { other })?);
    let mut pairs = Vec::with_capacity(own.len());
    let mut firsts = vec![None; own.len()];
    let lacks = |row: &TensorEntry, who: &str| {
        Error::new(ErrorKind::Shape, format!("{who} has no such tensor")).at(&row.path)
    };
    for position in 0..own.len().max(other.len()) {
        if let Some(row) = own.get(position).filter(|row| row.is_saved()) {
            let counterpart = match are_aligned {
                true => &other[position],
                false => *theirs.get(&*row.path).ok_or_else(|| lacks(row, "the other value"))?,
            };
            let first = *firsts[row.tie.unwrap_or(position)].get_or_insert(counterpart);
            compare(row, counterpart, (!row.first_saved).then_some(first))
                .map_err(|error| error.at(&row.path))?;
            pairs.extend(row.first_saved.then_some((row, counterpart)));
        }
        let is_extra = |row: &&TensorEntry| row.is_saved() && !ours.contains_key(&*row.path);
        if let Some(row) = other.get(position).filter(|row| !are_aligned && is_extra(row)) {
            return Err(lacks(row, "the value to update"));
        }
    }
    Ok(pairs)
}

/// `first` is the counterpart of the tensor that `own` is tied to, if it is.
fn compare(own: &TensorEntry, other: &TensorEntry, first: Option<&TensorEntry>) -> Result<()> {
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
        differ(ErrorKind::DType, dtype::name(kind), format!("would overflow at {value:e}"))
    } else if let Some(first) = first.filter(|first| first.meta().is_ok_and(|meta| meta.id != b.id))
    {
        differ(ErrorKind::Tie, format!("tied to `{}`", first.path), "not".into())
    } else {
        a.expect_writable()
    }
}
