//! Runs a stage whose weights are sharded. They are gathered for the call, and again for its backward pass.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::mem::DropGuard;

use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::sys::{autograd::is_recording, inspect::inspect, node::Since};
use crate::tree::{Gather, Moves, Tree, each_tensor, each_tensor_mut};

pub(super) fn run<X: Tree<Moves>, Y: Tree<Moves>>(
    gather: &dyn Gather,
    module: &RefCell<impl Tree<Moves>>,
    inputs: &mut X,
    call: impl FnOnce(&mut X) -> Result<Y>,
) -> Result<Y> {
    let _release = DropGuard::new(gather, Gather::release);
    let (regather, nodes) = (gather.hold()?, Since::now());
    let mut result = call(inputs)?;

    // A view of a weight, such as some rows of a table of positions, must outlast it.
    let mut copies = FxHashMap::<_, (tch::Tensor, tch::Tensor)>::default();
    each_tensor_mut(&mut result, |_, leaf| {
        let meta = inspect(leaf.tch)?;
        if gather.empties(meta.storage) {
            *leaf.tch = match copies.entry(meta.id) {
                Entry::Occupied(tie) => tie.into_mut(),
                Entry::Vacant(new) => new.insert((
                    leaf.tch.f_to_dtype(meta.kind()?, false, true)?,
                    leaf.tch.shallow_clone(),
                )),
            }
            .0
            .shallow_clone();
        }
        Ok(())
    })?;

    // Autograd takes the latest node that is ready, so it finishes a stage before it comes to the one before.
    let (mut ends, module) = (Vec::new(), module.borrow());
    for value in
        [&result as &dyn Tree<Moves>, inputs, &*module].into_iter().filter(|_| is_recording())
    {
        each_tensor(value, |_, leaf| {
            ends.extend(inspect(leaf.tch)?.computed.then(|| leaf.tch.shallow_clone()));
            Ok(())
        })?;
    }
    nodes.call_before(&ends, regather).map(|()| result)
}
