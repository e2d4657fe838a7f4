//! A model's tensors as a list, with their paths and ties.

use rustc_hash::FxHashMap;

use crate::device::{AnyDevice, Placement};
use crate::error::Result;
use crate::sys::inspect::{Facts, Id, inspect};
use crate::tensor::Tensor;
use crate::tree::{Merge, Role, Walk, each_tensor};

/// One defined leaf.
pub(crate) struct Entry {
    pub path: String,
    pub tensor: tch::Tensor,
    pub device: AnyDevice,
    pub role: Role,
    /// Trainable or frozen, as opposed to a buffer.
    pub parameter: bool,
    pub transient: bool,
    /// Its type names its device.
    pub pinned: bool,
    pub in_cell: bool,
    pub merge: Option<Merge>,
    /// The first entry that is a handle on the same tensor, unless this is the first.
    pub tie: Option<usize>,
    /// The parameter that this is a stored view of, and so follows.
    pub view_of: Option<usize>,
}

impl Entry {
    /// Another handle on the tensor.
    pub fn handle(&self) -> Tensor {
        Tensor::assume(self.tensor.shallow_clone(), self.device)
    }

    pub fn facts(&self) -> Result<Facts<'_>> {
        inspect(&self.tensor).map_err(|error| error.at(&self.path))
    }
}

/// The leaves of `model`, in the order of its fields.
pub(crate) fn inventory<M>(model: &(impl Walk<M> + ?Sized)) -> Result<Vec<Entry>> {
    let (mut entries, mut views) = (Vec::<Entry>::new(), Vec::new());
    let mut firsts = FxHashMap::<Id, usize>::default();
    each_tensor(model, |at, leaf| {
        let Some(device) = leaf.location()? else { return Ok(()) };
        let (facts, index) = (inspect(leaf.tch)?, entries.len());
        let first = *firsts.entry(facts.id).or_insert(index);
        if facts.base != 0 {
            views.push((index, first, facts.base));
        }
        entries.push(Entry {
            path: at.to_string(),
            tensor: leaf.tch.shallow_clone(),
            device,
            role: leaf.spec.role,
            parameter: leaf.is_parameter()?,
            transient: at.transient,
            pinned: matches!(leaf.spec.placement, Placement::Fixed(_)),
            in_cell: at.in_cell,
            merge: at.merge,
            tie: (first != index).then_some(first),
            view_of: None,
        });
        // One handle that calls the tensor a parameter makes it one.
        entries[first].parameter |= entries[index].parameter;
        Ok(())
    })?;
    for index in 0..entries.len() {
        entries[index].parameter = entries[entries[index].tie.unwrap_or(index)].parameter;
    }
    for (view, first, base) in views {
        // A raw tensor stops being a parameter while it is frozen, and its views follow it still.
        let leads = |&base: &usize| entries[base].parameter || entries[base].role == Role::Raw;
        let base = firsts.get(&base).copied().filter(leads);
        entries[view].view_of = base.filter(|_| !entries[first].parameter);
    }
    Ok(entries)
}
