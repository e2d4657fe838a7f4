//! Finds ties (several handles on one tensor) and stored views (a field that holds a view of a
//! weight, such as its transpose).

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Role;
use crate::error::Result;
use crate::sys::inspect::{Id, TensorMeta};

/// One of several leaves that are on the same storage. Leaves are named by the caller's indices.
#[derive(Clone, Copy)]
pub(crate) struct Member {
    pub index: usize,
    /// The first leaf that is a handle on the same tensor, which may be this one.
    pub first: usize,
    /// The first handle on the weight that this is a stored view of, such as its transpose.
    pub view_of: Option<usize>,
}

/// The sets of two or more leaves that are on one storage, in order. Usually there are none.
///
/// `memories` has each leaf's [`memory`](TensorMeta::memory) and index, and `leaf` gives the rest.
pub(crate) fn storage_groups<'a>(
    memories: impl Iterator<Item = (Id, usize)>,
    leaf: impl Fn(usize) -> Result<(TensorMeta<'a>, Role)>,
) -> Result<Vec<Vec<Member>>> {
    let mut keyed: SmallVec<_, 8> = memories.filter(|&(memory, _)| memory != 0).collect();
    keyed.sort_unstable();
    let mut groups = Vec::new();
    for group in keyed.chunk_by(|a, b| a.0 == b.0).filter(|group| group.len() > 1) {
        let leaves = group.iter().map(|&(_, index)| Ok((index, leaf(index)?)));
        groups.push(relate(&leaves.collect::<Result<Vec<_>>>()?));
    }
    // Addresses differ from run to run, and an error about a tie must not.
    groups.sort_unstable_by_key(|group| group[0].index);
    Ok(groups)
}

fn relate(group: &[(usize, (TensorMeta<'_>, Role))]) -> Vec<Member> {
    // For each tensor: its first handle, and the greatest role among its handles.
    let mut tensors = FxHashMap::default();
    for &(index, (ref meta, role)) in group {
        let (_, known, _) = tensors.entry(meta.id).or_insert((index, role, meta));
        *known = role.max(*known);
    }
    let member = |&(index, (ref meta, _)): &(usize, (TensorMeta<'_>, Role))| {
        let (first, role, _) = tensors[&meta.id];
        let base = tensors.get(&meta.base).filter(|(_, base_role, base)| {
            !meta.is_parameter(role) && *base_role != Role::Tensor && base.kind() == meta.kind()
        });
        Member { index, first, view_of: base.map(|base| base.0) }
    };
    group.iter().map(member).collect()
}
