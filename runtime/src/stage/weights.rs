//! Puts working copies in the place of a module's tensors for the length of a call.
//!
//! The module itself stays, so what the call leaves in its cells is there afterwards.

use std::cell::RefCell;

use rustc_hash::FxHashMap;
use tch::Kind;

use super::conversion::Conversion;
use crate::error::{ErrorKind, Result};
use crate::moves::{Loan, ToDevice};
use crate::sys::autograd::with_versions;
use crate::sys::inspect::{Id, inspect};
use crate::transfer::{Request, transfer};
use crate::tree::{Moves, TensorEntry, each_tensor_mut, replace_tensors, table};

/// Runs `call` while `module` has working copies. Also returns the dtype of the first weight that was cast.
pub(super) fn lend<M: ToDevice, Y>(
    module: &RefCell<M>,
    conversion: Conversion,
    call: impl FnOnce() -> Result<Y>,
) -> Result<(Y, Option<Kind>)> {
    let request = Request { detached: true, ..conversion.request() };
    let copy = with_versions(|| transfer(&*module.borrow(), request));
    let mut copy: M = copy.map_err(|error| match error.kind() {
        ErrorKind::Pinned => error.reworded(|_| {
            "the stage cannot compute in another dtype, since its type names its own: call \
             `erase_dtypes()` on the model"
                .into()
        }),
        _ => error,
    })?;
    let loan = Loan::begin(&*module.borrow(), &mut copy)?;
    let (originals, copies) = (table::<Moves>(&*module.borrow())?, table::<Moves>(&copy)?);
    let mut kinds = originals.iter().zip(&copies).map(|(a, b)| (a.tensor.kind(), b.tensor.kind()));
    let stored = kinds.find(|(stored, now)| stored != now).map(|(stored, _)| stored);

    let mut lent = Lent { module, originals, positions: FxHashMap::default() };
    for (position, copy) in copies.iter().enumerate() {
        let meta = copy.meta()?;
        lent.positions.insert(meta.id, (position, meta.version));
    }
    let tensors = Vec::from_iter(copies.iter().map(|row| row.tensor.shallow_clone()));
    replace_tensors::<Moves>(&mut *module.borrow_mut(), &tensors)?;
    let result = call()?;
    let ended = loan.end(&*module.borrow());
    drop((lent, loan));
    ended.map(|()| (result, stored))
}

/// Puts the module's own tensors back when it is dropped.
struct Lent<'a, M: ToDevice> {
    module: &'a RefCell<M>,
    originals: Vec<TensorEntry>,
    /// For each copy, the position of its original and the version that it started with.
    positions: FxHashMap<Id, (usize, u32)>,
}

impl<M: ToDevice> Drop for Lent<'_, M> {
    fn drop(&mut self) {
        // The same walk has succeeded before.
        let _ = each_tensor_mut(&mut *self.module.borrow_mut(), |at, leaf| {
            let meta = inspect(leaf.tch)?;
            let original = match self.positions.get(&meta.id) {
                Some(&(position, version)) if version == meta.version => {
                    self.originals.get(position)
                }
                // A cache that the call has made or written stays as it is.
                _ if at.transient => None,
                _ => self.originals.iter().find(|row| at.strip_from(&row.path) == Some("")),
            };
            original.inspect(|row| *leaf.tch = row.tensor.shallow_clone());
            Ok(())
        });
    }
}
