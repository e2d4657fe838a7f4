//! Sorts leaves into those that travel alone, those that are second handles, and those that overlap.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tch::Kind;

use super::overlap::{self, Sets, View};
use super::settle::Fault;
use crate::device::AnyDevice;
use crate::dtype;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::inspect::{Facts, Id, inspect};
use crate::tree::{Order, Role, agree};

/// A tensor with its orders.
pub(super) struct Item<'a> {
    /// Its position among the leaves.
    pub leaf: usize,
    pub tensor: &'a tch::Tensor,
    pub facts: Facts<'a>,
    pub order: Order,
    /// An activation: the gradient flows back through its copy.
    pub linked: bool,
    /// The item that this is a stored view of.
    pub parent: Option<usize>,
    pub planned: bool,
}

impl<'a> Item<'a> {
    pub fn new(leaf: usize, tensor: &'a tch::Tensor, order: Order) -> Result<Self> {
        let facts = inspect(tensor)?;
        let linked = match order.role {
            Role::Parameter => false,
            Role::Raw => facts.computed,
            Role::Tensor => facts.computed || facts.trainable,
        };
        Ok(Self { leaf, tensor, facts, order, linked, parent: None, planned: !facts.defined() })
    }

    pub fn target_kind(&self) -> Result<Kind> {
        self.order.kind.map_or_else(|| self.facts.kind(), Ok)
    }

    /// Whether the result is an autograd leaf that requires a gradient.
    pub fn trainable(&self) -> bool {
        self.facts.trainable && !self.linked && self.order.kind.is_none_or(dtype::has_gradients)
    }

    pub fn view(&self) -> Result<View> {
        Ok(View::of(&self.facts, self.facts.kind()?.elt_size_in_bytes()))
    }
}

/// What to do with each item that is not kept as it is.
#[derive(Default)]
pub(super) struct Plan {
    /// Dense, unlinked and overlapping nothing: the usual case, and the fast one.
    pub dense: SmallVec<[usize; 4]>,
    /// Left to libtorch: sparse tensors, activations and slices with gaps.
    pub other: Vec<usize>,
    /// Sets of views that must go on sharing memory.
    pub joints: Vec<Vec<usize>>,
    /// Second handles, each with the item that it is a handle on.
    pub ties: Vec<(usize, usize)>,
}

impl Plan {
    /// Plans for the items of one value.
    pub fn add(
        &mut self,
        items: &mut [Item<'_>],
        value: impl Iterator<Item = usize> + Clone,
    ) -> Result<(), Fault> {
        for family in families(items, value.clone()) {
            self.add_family(items, &family)?;
            family.iter().for_each(|&index| items[index].planned = true);
        }
        value
            .filter(|&index| !items[index].planned)
            .try_for_each(|index| self.add_single(items, index))
    }

    fn add_single(&mut self, items: &[Item<'_>], index: usize) -> Result<(), Fault> {
        let item = &items[index];
        if item.order.keep {
            return Ok(());
        }
        if item.linked || !item.facts.strided {
            self.other.push(index);
        } else if item.facts.dense {
            self.dense.push(index);
        } else {
            let view = item.view().map_err(|error| Fault::at(item.leaf, error))?;
            // Copying element by element would multiply a view that repeats them.
            if view.is_expanded() || view.is_folded() {
                self.joints.push(vec![index]);
            } else {
                self.other.push(index);
            }
        }
        Ok(())
    }

    fn add_family(&mut self, items: &mut [Item<'_>], family: &[usize]) -> Result<(), Fault> {
        let mut positions = FxHashMap::<Id, usize>::default();
        let (mut distinct, mut handles) = (Vec::new(), Vec::new());
        for &index in family {
            match positions.entry(items[index].facts.id) {
                Entry::Occupied(position) => handles.push((index, *position.get())),
                Entry::Vacant(position) => {
                    position.insert(distinct.len());
                    distinct.push(index);
                }
            }
        }
        for &(handle, position) in &handles {
            items[distinct[position]].linked &= items[handle].linked;
        }

        let mut pairs = Vec::new();
        if distinct.len() > 1 {
            let view = |&index: &usize| {
                items[index].view().map_err(|error| Fault::at(items[index].leaf, error))
            };
            let mut views = distinct.iter().map(view).collect::<Result<Vec<_>, _>>()?;
            for (position, &index) in distinct.iter().enumerate() {
                if let Some(&base) = positions.get(&items[index].facts.base)
                    && is_stored_view(&items[index], &items[distinct[base]])
                {
                    (items[index].parent, items[index].linked) = (Some(distinct[base]), false);
                    pairs.push((base, position));
                } else if items[index].linked && views[position].is_folded() {
                    // Writing sliding windows over each other would multiply their gradient, so
                    // such an activation counts as empty here, and is copied by itself.
                    views[position].sizes.fill(0);
                }
            }
            pairs.extend(overlap::overlapping_pairs(&views));
        }
        let mut sets = Sets::new(distinct.len());
        pairs.into_iter().for_each(|(a, b)| sets.merge(a, b));

        // The tensors of each set, and then its second handles.
        let mut groups = vec![(Vec::new(), Vec::new()); distinct.len()];
        for (position, &index) in distinct.iter().enumerate() {
            groups[sets.find(position)].0.push(index);
        }
        for (handle, position) in handles {
            groups[sets.find(position)].1.push((handle, distinct[position]));
        }
        for (members, ties) in groups.into_iter().filter(|(members, _)| !members.is_empty()) {
            let everyone: Vec<_> =
                members.iter().copied().chain(ties.iter().map(|&(handle, _)| handle)).collect();
            if unite(items, &everyone)? {
                continue;
            }
            self.ties.extend(ties);
            match members[..] {
                [only] => self.add_single(items, only)?,
                _ => self.joints.push(members),
            }
        }
        Ok(())
    }
}

fn is_stored_view(view: &Item<'_>, base: &Item<'_>) -> bool {
    let own_parameter = view.facts.trainable || view.order.role == Role::Parameter;
    !own_parameter && !base.linked && view.facts.kind() == base.facts.kind()
}

/// The sets of two or more of a value's items that are on one storage.
fn families(items: &[Item<'_>], value: impl Iterator<Item = usize>) -> Vec<Vec<usize>> {
    let key = |index: usize| {
        if items[index].facts.strided { items[index].facts.storage } else { items[index].facts.id }
    };
    let mut keyed: SmallVec<[_; 8]> =
        value.filter(|&index| !items[index].planned).map(|index| (key(index), index)).collect();
    keyed.sort_unstable();
    let shared = keyed.chunk_by(|a, b| a.0 == b.0).filter(|family| family.len() > 1);
    let mut families: Vec<Vec<_>> =
        shared.map(|family| family.iter().map(|&(_, index)| index).collect()).collect();
    // Addresses differ from run to run; the error for a split tie must not.
    families.sort_unstable();
    families
}

/// Checks that items that share elements are all bound for one place. Returns whether all stay.
fn unite(items: &mut [Item<'_>], everyone: &[usize]) -> Result<bool, Fault> {
    let typed = everyone.iter().find(|&&index| items[index].order.role != Role::Raw);
    let leader = &items[*typed.unwrap_or(&everyone[0])];
    for item in everyone.iter().map(|&index| &items[index]) {
        let ends = |item: &Item<'_>| -> Result<(AnyDevice, Kind, Kind)> {
            Ok((item.order.device, item.facts.kind()?, item.target_kind()?))
        };
        let (a, b) = ends(leader)
            .and_then(|a| Ok((a, ends(item)?)))
            .map_err(|error| Fault::at(item.leaf, error))?;
        let (split, fix) = if !agree(a.0, b.0, item.order.role == Role::Raw) {
            (format!("put one on {} and the other on {}", a.0, b.0), "device")
        } else if (a.1, a.2) != (b.1, b.2) && (a.1 != a.2 || b.1 != b.2) {
            (format!("make one {} and the other {}", dtype::name(a.2), dtype::name(b.2)), "dtype")
        } else {
            continue;
        };
        let message = format!(
            "share their elements, and this would {split}: give both the same {fix} in their types"
        );
        return Err(Fault {
            leaves: vec![leader.leaf, item.leaf],
            error: Error::new(ErrorKind::Tie, message),
        });
    }
    let (device, keep) =
        (leader.order.device, everyone.iter().all(|&index| items[index].order.keep));
    for &index in everyone {
        items[index].order = Order { device, keep, ..items[index].order };
    }
    Ok(keep)
}
