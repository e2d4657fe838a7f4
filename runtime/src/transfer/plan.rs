//! Sorts tensors into those that are copied alone, second handles, and views that overlap.

use smallvec::SmallVec;
use tch::Kind;

use super::leaf::{Item, LeafError};
use super::overlap::{self, Sets};
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::tree::ties::{self, Member};
use crate::tree::{Role, same_device};

/// What to do with each item that is not kept as it is.
#[derive(Default)]
pub(super) struct CopyPlan {
    /// Dense, no activation, and overlapping nothing: the usual case, and the fast one.
    pub dense: SmallVec<usize, 4>,
    /// Left to libtorch: sparse tensors, activations and slices with gaps.
    pub other: Vec<usize>,
    /// Sets of views that must go on sharing memory.
    pub groups: Vec<Vec<usize>>,
    /// Second handles, each with the item that it is a handle on.
    pub ties: Vec<(usize, usize)>,
}

impl CopyPlan {
    /// Plans for `items`. Each of `values` lists those of one value; ties hold only within one.
    pub fn new(
        items: &mut [Item<'_>],
        values: impl Iterator<Item = impl Iterator<Item = usize>>,
    ) -> Result<Self, LeafError> {
        let (mut plan, mut alone): (_, SmallVec<_, 16>) =
            (Self::default(), std::iter::repeat_n(true, items.len()).collect());
        for value in values {
            let memories = value.map(|index| (items[index].meta.memory(), index));
            for group in ties::storage_groups(memories, |index| {
                Ok((items[index].meta, items[index].destination.role))
            })? {
                group.iter().for_each(|member| alone[member.index] = false);
                plan.add_storage_group(items, &group)?;
            }
        }
        (0..items.len())
            .filter(|&index| alone[index])
            .try_for_each(|index| plan.add_single(items, index))?;
        plan.dense.sort_unstable();
        Ok(plan)
    }

    fn add_single(&mut self, items: &[Item<'_>], index: usize) -> Result<(), LeafError> {
        let item = &items[index];
        if item.destination.keep {
            return Ok(());
        }
        if item.is_activation || !item.meta.strided {
            self.other.push(index);
        } else if item.meta.dense {
            self.dense.push(index);
        } else {
            let view = item.view().map_err(item.blame())?;
            // Copying element by element would multiply a view that repeats them.
            if view.is_expanded() || view.is_folded() {
                self.groups.push(vec![index]);
            } else {
                self.other.push(index);
            }
        }
        Ok(())
    }

    /// Splits the leaves on one storage into sets that share elements, and plans for each set.
    fn add_storage_group(
        &mut self,
        items: &mut [Item<'_>],
        group: &[Member],
    ) -> Result<(), LeafError> {
        let position = |index| group.partition_point(|member| member.index < index);
        let (mut sets, mut views) = (Sets::new(group.len()), Vec::new());
        for &Member { index, first, .. } in group {
            items[first].is_activation &= items[index].is_activation;
            sets.merge(position(index), position(first));
        }
        let distinct: Vec<_> = group.iter().filter(|member| member.index == member.first).collect();
        for &&Member { index, view_of, .. } in distinct.iter().filter(|_| distinct.len() > 1) {
            let mut view = items[index].view().map_err(items[index].blame())?;
            if let Some(base) = view_of.filter(|&base| !items[base].is_activation) {
                (items[index].view_of, items[index].is_activation) = (Some(base), false);
                sets.merge(position(index), position(base));
            } else if items[index].is_activation && view.is_folded() {
                // Writing sliding windows over each other would multiply their gradient, so such an
                // activation counts as empty here, and is copied by itself.
                view.sizes.fill(0);
            }
            views.push(view);
        }
        for (a, b) in overlap::overlapping_pairs(&views) {
            sets.merge(position(distinct[a].index), position(distinct[b].index));
        }

        let mut by_set = vec![Vec::new(); group.len()];
        (0..group.len()).for_each(|position| by_set[sets.find(position)].push(group[position]));
        for set in by_set.into_iter().filter(|set| !set.is_empty()) {
            if share_destination(items, &set)? {
                continue;
            }
            let (tensors, handles): (Vec<Member>, Vec<_>) =
                set.iter().partition(|member| member.index == member.first);
            self.ties.extend(handles.iter().map(|handle| (handle.index, handle.first)));
            match tensors[..] {
                [only] => self.add_single(items, only.index)?,
                _ => self.groups.push(tensors.iter().map(|member| member.index).collect()),
            }
        }
        Ok(())
    }
}

/// Gives items that share elements one destination, or fails if theirs differ. Returns
/// whether all are kept as they are.
fn share_destination(items: &mut [Item<'_>], set: &[Member]) -> Result<bool, LeafError> {
    let all = || set.iter().map(|member| &items[member.index]);
    // A raw tensor does not say which logical CPU it goes to.
    let leader =
        all().find(|item| item.destination.role != Role::Raw).unwrap_or(&items[set[0].index]);
    let kinds =
        |item: &Item<'_>| -> Result<(Kind, Kind)> { Ok((item.meta.kind()?, item.target_kind()?)) };
    let (device, ours) = (leader.destination.device, kinds(leader).map_err(leader.blame())?);
    for item in all() {
        let (other, theirs) = (item.destination.device, kinds(item).map_err(item.blame())?);
        let refusal = |split: String, fix| {
            let message = format!(
                "share their elements, and this would {split}: give both the same {fix} in their types"
            );
            Error::new(ErrorKind::Tie, message)
        };
        let error = if !same_device(device, other, item.destination.role == Role::Raw) {
            refusal(format!("put one on {device} and the other on {other}"), "device")
                .with_data([device, other])
        } else if ours != theirs && (ours.0 != ours.1 || theirs.0 != theirs.1) {
            refusal(
                format!("make one {} and the other {}", dtype::name(ours.1), dtype::name(theirs.1)),
                "dtype",
            )
        } else {
            continue;
        };
        return Err(LeafError { leaves: vec![leader.leaf, item.leaf], error });
    }
    let keep = all().all(|item| item.destination.keep);
    for member in set {
        let destination = &mut items[member.index].destination;
        (destination.device, destination.keep) = (device, keep);
    }
    Ok(keep)
}
