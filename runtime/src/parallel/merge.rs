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
use crate::transfer::{Copying, Overwrite, Source, host_values, overwrite, same_bits};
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
        let mut groups = Vec::<Group>::new();
        for (index, (position, entry)) in layout.those(ModelLeaf::is_merged).enumerate() {
            let kind = entry.tensor.f_kind()?;
            let rule = entry.merge.or(dtype::has_gradients(kind).then_some(Merge::Mean));
            let member = Member { index, position, len: entry.tensor.numel() as i64 };
            match groups.iter_mut().find(|group| (group.kind, group.rule) == (kind, rule)) {
                _ if !self.changed[index] => {}
                Some(group) => group.members.push(member),
                None => groups.push(Group { kind, rule, members: vec![member] }),
            }
        }
        let start = |group: Group| {
            let before = group.join(&self.before)?;
            Ok((self.aggregate(&group, &before, rows, leads)?, group, before))
        };
        let groups = groups.into_iter().map(start).collect::<Result<Vec<_>>>()?;
        let parts = groups.iter().flat_map(|(Aggregate { least, greatest, total }, ..)| {
            [(least, Reduction::Min), (greatest, Reduction::Max), (total, Reduction::Sum)]
        });
        world.reduce_small(&parts.collect::<Vec<_>>())?;
        let conclude = |(aggregate, group, before): (Aggregate, Group, Tensor)| {
            let conclude = |start, len| {
                aggregate.part(start, len)?.conclude(group.rule, &before.f_narrow(0, start, len)?)
            };
            let after = conclude(0, before.numel() as i64).map_err(|error| {
                let culprit =
                    group.places().find(|&(start, one)| conclude(start, one.len).is_err());
                error.at(culprit.map_or("", |(_, one)| &layout.entries[one.position].path))
            })?;
            Ok((group, [before, after]))
        };
        groups.into_iter().map(conclude).collect::<Result<_>>().map(Merged)
    }

    /// This rank's part of the summary of a `group`, whose values were `before`.
    fn aggregate(
        &self,
        group: &Group,
        before: &Tensor,
        all_rows: f64,
        leads: bool,
    ) -> Result<Aggregate> {
        let (before, rule) = (wide(before)?, group.rule);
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
            let value = wide(&group.join(values)?)?;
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

/// Leaves of one dtype and rule, which are merged as one vector.
struct Group {
    kind: Kind,
    rule: Option<Merge>,
    members: Vec<Member>,
}

struct Member {
    /// Its places among the merged leaves, and among all.
    index: usize,
    position: usize,
    len: i64,
}

impl Group {
    /// The members' elements end to end, from the `values` of all merged leaves.
    fn join(&self, values: &[Tensor]) -> Result<Tensor> {
        let parts = self.members.iter().map(|member| inspect(&values[member.index])?.flat());
        Ok(Tensor::f_cat(&parts.collect::<Result<Vec<_>>>()?, 0)?)
    }

    /// Each member, with its start in such a vector.
    fn places(&self) -> impl Iterator<Item = (i64, &Member)> {
        self.members.iter().scan(0, |end, one| Some((std::mem::replace(end, *end + one.len), one)))
    }
}

/// As `f64` or `i64`, which hold every value exactly. A complex number is a pair.
fn wide(tensor: &Tensor) -> Result<Tensor> {
    let real = if tensor.is_complex() { tensor.f_view_as_real()? } else { tensor.shallow_clone() };
    Ok(real.f_to_kind(if real.is_floating_point() { Kind::Double } else { Kind::Int64 })?)
}

/// The replicas' values of each element of a group.
struct Aggregate {
    least: Tensor,
    greatest: Tensor,
    /// The sum that the rule needs.
    total: Tensor,
}

impl Aggregate {
    fn part(&self, start: i64, len: i64) -> Result<Self> {
        let part = |all: &Tensor| all.f_narrow(0, start, len);
        Ok(Self {
            least: part(&self.least)?,
            greatest: part(&self.greatest)?,
            total: part(&self.total)?,
        })
    }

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

/// The leaves that change, with their old and their new values.
pub(super) struct Merged(Vec<(Group, [Tensor; 2])>);

impl Merged {
    pub fn apply(&self, layout: &Layout) -> Result<()> {
        self.write(layout, 1)
    }

    pub fn undo(&self, layout: &Layout) -> Result<()> {
        self.write(layout, 0)
    }

    fn write(&self, layout: &Layout, which: usize) -> Result<()> {
        let mut writes = Vec::new();
        for (group, values) in &self.0 {
            let (bytes, kind) = (inspect(&values[which])?.bytes()?, group.kind);
            writes.extend(group.places().map(|(start, member)| Overwrite {
                tensor: &layout.entries[member.position].tensor,
                source: Source::Memory(bytes.split_at(start as usize * kind.elt_size_in_bytes()).1),
                kind,
            }));
        }
        overwrite(&writes)
    }
}
