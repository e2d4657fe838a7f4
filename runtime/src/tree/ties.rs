//! Finds which of a value's tensors are ties or stored views. Nothing else decides that.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Role;
use crate::sys::inspect::TensorMeta;

/// One of several leaves that are on the same storage. Leaves are named by the caller's indices.
#[derive(Clone, Copy)]
pub(crate) struct Member {
    pub index: usize,
    /// The first leaf that is a handle on the same tensor, which may be this one.
    pub first: usize,
    /// The first handle on the weight that this is a stored view of, such as its transpose.
    pub view_of: Option<usize>,
}

/// The sets of two or more of `indices` whose leaves are on one storage, in order. Usually there are
/// none. `leaf` gives the tensor and the role for an index.
pub(crate) fn storage_groups<'a>(
    indices: impl Iterator<Item = usize>,
    leaf: impl Fn(usize) -> (&'a TensorMeta<'a>, Role),
) -> Vec<Vec<Member>> {
    let keyed =
        indices.map(|index| (leaf(index).0.memory(), index)).filter(|&(memory, _)| memory != 0);
    let mut keyed: SmallVec<[_; 8]> = keyed.collect();
    keyed.sort_unstable();
    let shared = keyed.chunk_by(|a, b| a.0 == b.0).filter(|group| group.len() > 1);
    let mut groups: Vec<_> =
        shared.map(|group| relate(group.iter().map(|pair| pair.1), &leaf)).collect();
    // Addresses differ from run to run, and an error about a tie must not.
    groups.sort_unstable_by_key(|group| group[0].index);
    groups
}

fn relate<'a>(
    group: impl Iterator<Item = usize> + Clone,
    leaf: impl Fn(usize) -> (&'a TensorMeta<'a>, Role),
) -> Vec<Member> {
    // For each tensor: its first handle, and the role of the handle that says most about it.
    let mut tensors = FxHashMap::default();
    for (index, (meta, role)) in group.clone().map(|index| (index, leaf(index))) {
        let (_, known) = tensors.entry(meta.id).or_insert((index, role));
        *known = role.max(*known);
    }
    let member = |index| {
        let meta = leaf(index).0;
        let (first, role) = tensors[&meta.id];
        let base = tensors.get(&meta.base).filter(|&&(base, base_role)| {
            !meta.is_parameter(role)
                && base_role != Role::Tensor
                && leaf(base).0.kind() == meta.kind()
        });
        Member { index, first, view_of: base.map(|&(base, _)| base) }
    };
    group.map(member).collect()
}
