//! Makes one value of what the replicas wrote to each buffer, by the rule of its field.
//!
//! Replicas that agree on an element give exactly their value. The least and the greatest value show
//! whether they do, and like the sums can be reduced over ranks without gathering them.

use tch::{Kind, Tensor};

use super::World;
use super::layout::{Layout, ModelLeaf};
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::group::Reduction;
use crate::sys::inspect::inspect;
use crate::sys::number;
use crate::transfer::{Copying, assign, host_values, same_bits};
use crate::tree::{Merge, Moves, Tree, each_tensor};

/// The values that `replica` has for the merged leaves. A forward pass may have put other tensors in
/// its cells than its `own`.
pub(super) fn values(
    replica: &dyn Tree<Moves>,
    own: &[Tensor],
    layout: &Layout,
) -> Result<Vec<Tensor>> {
    let reshaped = || {
        let message = "a forward pass added, removed or reshaped a buffer, so the replicas' cannot be merged: \
                       mark a cache `#[typetorch(transient)]`";
        Error::new(ErrorKind::Shape, message)
    };
    let mut leaves = Vec::new();
    each_tensor(replica, |at, leaf| {
        leaves.extend((!at.transient && leaf.tch.defined()).then(|| leaf.tch.shallow_clone()));
        Ok(())
    })?;
    let entries = || layout.those(|entry| !entry.transient);
    if entries().count() != leaves.len() {
        return Err(reshaped());
    }
    let mut merged = Vec::new();
    for ((position, entry), leaf) in
        entries().zip(&leaves).filter(|((_, entry), _)| entry.is_merged())
    {
        let (now, before) = (inspect(leaf)?, inspect(&own[position])?);
        if now.sizes() != before.sizes() || now.kind()? != before.kind()? {
            return Err(reshaped().at(&entry.path));
        }
        if before.trainable && now.id != before.id {
            let message = "a forward pass replaced this parameter, so its gradient would be lost: write it in place";
            return Err(Error::new(ErrorKind::Invalid, message).at(&entry.path));
        }
        merged.push(leaf);
    }
    host_values(merged, Copying::IfNeeded)
}

/// The merged leaves before and after one batch.
pub(super) struct Writes {
    before: Vec<Tensor>,
    /// For each replica that ran here, its [`values`] and its rows.
    replicas: Vec<(Vec<Tensor>, usize)>,
    /// Whether any replica changed each leaf.
    pub changed: Vec<bool>,
}

impl Writes {
    pub fn new(layout: &Layout, replicas: Vec<(Vec<Tensor>, usize)>) -> Result<Self> {
        let merged = layout.those(ModelLeaf::is_merged).map(|(_, entry)| &*entry.tensor);
        let before = host_values(merged, Copying::IfNeeded)?;
        let mut changed = vec![false; before.len()];
        for (values, _) in &replicas {
            for ((changed, after), before) in changed.iter_mut().zip(values).zip(&before) {
                *changed = *changed || !same_bits(after, before)?;
            }
        }
        Ok(Self { before, replicas, changed })
    }

    /// The new values of the leaves that changed on any rank. `rows` are the whole batch's, and
    /// `leads` says that no lower rank has any.
    pub fn merge(&self, layout: &Layout, world: &World, rows: f64, leads: bool) -> Result<Merged> {
        let mut leaves = Vec::new();
        for (index, (position, entry)) in layout.those(ModelLeaf::is_merged).enumerate() {
            if self.changed[index] {
                let rule = entry
                    .merge
                    .or(dtype::has_gradients(entry.tensor.f_kind()?).then_some(Merge::Mean));
                leaves.push((position, index, rule, self.aggregate(index, rule, rows, leads)?));
            }
        }
        let parts = leaves.iter().flat_map(|(.., Aggregate { least, greatest, total })| {
            [(least, Reduction::Min), (greatest, Reduction::Max), (total, Reduction::Sum)]
        });
        world.reduce_small(&parts.collect::<Vec<_>>())?;
        let conclude = |(position, index, rule, aggregate): (usize, usize, _, Aggregate)| {
            let before = &self.before[index];
            let after = aggregate
                .conclude(rule, before)
                .map_err(|error| error.at(&layout.entries[position].path))?;
            Ok((position, before.f_to_dtype(before.f_kind()?, false, true)?, after))
        };
        leaves.into_iter().map(conclude).collect::<Result<_>>().map(Merged)
    }

    /// This rank's part of the summary of one leaf.
    fn aggregate(
        &self,
        index: usize,
        rule: Option<Merge>,
        all_rows: f64,
        leads: bool,
    ) -> Result<Aggregate> {
        let before = wide(&self.before[index])?;
        let filled = |float: f64, integer: i64| {
            number::full_like(
                &before,
                if before.is_floating_point() { float.into() } else { integer.into() },
            )
        };
        let mut least = filled(f64::INFINITY, i64::MAX)?;
        let mut greatest = filled(f64::NEG_INFINITY, i64::MIN)?;
        let mut total = filled(0.0, 0)?;
        if rule == Some(Merge::Mean) {
            total = total.f_to_kind(Kind::Double)?;
        }
        for (number, (values, rows)) in self.replicas.iter().enumerate() {
            let value = wide(&values[index])?;
            (least, greatest) = (least.f_minimum(&value)?, greatest.f_maximum(&value)?);
            let share = match rule {
                Some(Merge::Mean) => {
                    number::mul(&value.f_to_kind(Kind::Double)?, (*rows as f64 / all_rows).into())?
                }
                // An infinity that stays must not count as a change of NaN.
                Some(Merge::Sum) => number::masked_fill(
                    &value.f_sub(&before)?,
                    &value.f_eq_tensor(&before)?,
                    0.into(),
                )?,
                Some(Merge::First) if leads && number == 0 => value,
                _ => continue,
            };
            total = total.f_add(&share)?;
        }
        Ok(Aggregate { least, greatest, total })
    }
}

/// As `f64` or `i64`, which hold every value exactly. A complex number is a pair.
fn wide(tensor: &Tensor) -> Result<Tensor> {
    let real = if tensor.is_complex() { tensor.f_view_as_real()? } else { tensor.shallow_clone() };
    Ok(real.f_to_kind(if real.is_floating_point() { Kind::Double } else { Kind::Int64 })?)
}

/// The replicas' values of each element of a leaf.
struct Aggregate {
    least: Tensor,
    greatest: Tensor,
    /// The sum that the rule needs.
    total: Tensor,
}

impl Aggregate {
    fn conclude(self, rule: Option<Merge>, before: &Tensor) -> Result<Tensor> {
        let Self { least, greatest, total } = self;
        let after = match rule {
            Some(Merge::Mean) => {
                let agreed = least
                    .f_eq_tensor(&greatest)?
                    .f_logical_and(&total.f_isnan()?.f_logical_not()?)?;
                let mean = if least.is_floating_point() {
                    total
                } else {
                    total.f_round()?.f_to_kind(Kind::Int64)?
                };
                least.f_where_self(&agreed, &mean)?
            }
            Some(Merge::Sum) => wide(before)?.f_add(&total)?,
            Some(Merge::First) => total,
            Some(Merge::Max) => greatest,
            Some(Merge::Min) => least,
            None if least.f_equal(&greatest)? => least,
            None => {
                let message = "the replicas wrote different values, and only floats are averaged: mark the field \
                               `#[typetorch(merge = \"sum\")]`, or `max`, `min`, `first` or `mean`";
                return Err(Error::new(ErrorKind::Invalid, message));
            }
        };
        let after = if before.is_complex() { after.f_view_as_complex()? } else { after };
        let narrow = after.f_to_kind(before.f_kind()?)?;
        let fits = match before.f_kind()? {
            Kind::Bool => true,
            kind if dtype::has_gradients(kind) => narrow.f_isinf()?.f_equal(&after.f_isinf()?)?,
            _ => wide(&narrow)?.f_equal(&after)?,
        };
        if !fits {
            let message = format!(
                "the sum of the replicas' changes is too large for {}",
                dtype::name(before.f_kind()?)
            );
            return Err(Error::new(ErrorKind::DType, message));
        }
        Ok(narrow)
    }
}

/// The position of each leaf that changes, with its old and its new values.
pub(super) struct Merged(Vec<(usize, Tensor, Tensor)>);

impl Merged {
    pub fn apply(&self, layout: &Layout) -> Result<()> {
        self.0.iter().try_for_each(|(leaf, _, after)| assign(&layout.entries[*leaf].tensor, after))
    }

    pub fn undo(&self, layout: &Layout) -> Result<()> {
        self.0
            .iter()
            .try_for_each(|(leaf, before, _)| assign(&layout.entries[*leaf].tensor, before))
    }
}
