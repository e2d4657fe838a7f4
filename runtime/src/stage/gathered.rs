//! Runs a stage whose weights are sharded. They are gathered for the call, and again for its backward pass.

use rustc_hash::FxHashMap;

use crate::error::Result;
use crate::moves::ToDevice;
use crate::sys::{autograd::is_recording, node};
use crate::tree::{Gather, Moves, replace_by_id, table};

pub(super) fn run<Y: ToDevice>(gather: &dyn Gather, call: impl FnOnce() -> Result<Y>) -> Result<Y> {
    struct Release<'a>(&'a dyn Gather);
    impl Drop for Release<'_> {
        fn drop(&mut self) {
            self.0.release();
        }
    }
    let _release = Release(gather);
    let regather = gather.hold()?;
    let mut result = call()?;

    let (mut own, mut tracked) = (FxHashMap::default(), Vec::new());
    for row in table::<Moves>(&result)?.into_iter().filter(|row| row.tie.is_none()) {
        let (meta, mut tensor) = (row.meta()?, row.tensor.shallow_clone());
        // A view of a weight, such as some rows of a table of positions, must outlast it.
        if gather.empties(meta.storage) {
            tensor = tensor.f_to_dtype(meta.kind()?, false, true)?;
        }
        tracked.extend((is_recording() && tensor.requires_grad()).then_some(meta.id));
        own.insert(meta.id, (tensor, row.device));
    }
    // Autograd takes the latest node that is ready, so it finishes a stage before it reaches this one of the
    // stage before.
    if !tracked.is_empty() {
        let ends = || tracked.iter().map(|id| &own[id].0);
        let linked = node::attach(ends(), [], ends(), move |_, all| regather().map(|()| all))?;
        for (id, linked) in tracked.iter().zip(linked) {
            own.get_mut(id).expect("it is a result").0 = linked;
        }
    }
    replace_by_id(&mut result, |id| own.get(&id).map(|(tensor, device)| (tensor, *device)))?;
    Ok(result)
}
