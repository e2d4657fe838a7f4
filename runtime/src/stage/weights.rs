//! Puts working copies in the place of a module's tensors for the length of a call.
//!
//! The module itself stays, so what the call leaves in its cells is there afterwards.

use std::cell::RefCell;

use rustc_hash::{FxHashMap, FxHashSet};
use tch::Kind;

use super::Pass;
use super::conversion::Conversion;
use super::shared::SharedCopies;
use crate::error::{ErrorKind, Result};
use crate::moves::{Loan, ToDevice};
use crate::sys::autograd::with_versions;
use crate::sys::inspect::{Id, inspect};
use crate::transfer::{Lookahead, Request, Wanted, transfer};
use crate::tree::{Choices, LeafRef, Moves, Site, TensorEntry};
use crate::tree::{each_tensor_mut, replace_by_id, table, with_same_tensors};

/// Runs `call` while `module` has working copies. Also returns the dtype of the first weight that was cast.
pub(super) fn lend<M: ToDevice, Y>(
    module: &RefCell<M>,
    pass: &Pass,
    call: impl FnOnce() -> Result<Y>,
) -> Result<(Y, Option<Kind>)> {
    let originals = table::<Moves>(&*module.borrow())?;
    let has_cache = originals.iter().any(|row| row.transient);
    let is_shared = if has_cache { SharedCopies::find(&originals)? } else { Vec::new() };
    let fetched = pass
        .site
        .as_ref()
        .filter(|_| pass.fetches)
        .map(|site| with_fetched(&*module.borrow(), &originals, site, pass.conversion));
    let (fetched, device) = (fetched.transpose()?, pass.conversion.device.filter(|_| pass.fetches));
    let request = Request { detached: true, ..pass.conversion.on(device).request() };
    let copy = with_versions(|| transfer(fetched.as_ref().unwrap_or(&*module.borrow()), request));
    let mut copy: M = copy.map_err(|error| match error.kind() {
        ErrorKind::Pinned => error.reworded(|_| {
            "the stage cannot compute in another dtype, since its type names its own: call \
             `erase_dtypes()` on the model"
                .into()
        }),
        _ => error,
    })?;
    let loan = Loan::begin(&*module.borrow(), &mut copy)?;
    let copies = table::<Moves>(&copy)?;
    let mut kinds = originals.iter().zip(&copies).map(|(a, b)| (a.tensor.kind(), b.tensor.kind()));
    let stored = kinds.find(|(stored, now)| stored != now).map(|(stored, _)| stored);

    let mut caches = SharedCopies::default();
    for ((original, copy), is_shared) in originals.iter().zip(&copies).zip(is_shared) {
        if is_shared && original.transient {
            caches.add(original, copy)?;
        }
    }
    let mut lent = Lent { module, originals, positions: FxHashMap::default() };
    for (position, copy) in copies.iter().enumerate() {
        let meta = copy.meta()?;
        lent.positions.insert(meta.id, (position, meta.version));
    }
    let mut rows = copies.iter();
    each_tensor_mut(&mut *module.borrow_mut(), |_, leaf| {
        if let Some(row) = leaf.tch.defined().then(|| rows.next()).flatten() {
            leaf.set(&row.tensor, row.device);
        }
        Ok(())
    })?;
    let result = call()?;
    let ended = loan.end(&*module.borrow());
    let ended = ended.and_then(|()| caches.write_back(&mut *module.borrow_mut()));
    drop((lent, loan));
    ended.map(|()| (result, stored))
}

/// The weights among a stage's `rows` that can be fetched ahead. Views that overlap go with the rest.
fn wanted<'r>(
    rows: impl IntoIterator<Item = &'r TensorEntry>,
    conversion: Conversion,
) -> Result<Vec<Wanted>> {
    let (mut wanted, mut seen) = (Vec::new(), FxHashSet::default());
    for row in rows.into_iter().filter(|row| row.rests() && !row.shares_storage) {
        let device = (!row.is_raw()).then_some(row.device);
        if conversion.moves(LeafRef { tch: &row.tensor, device, declared: row.declared })?
            && seen.insert(row.memory)
        {
            let kind = conversion.kind(&row.meta()?, row.declared);
            wanted.push(Wanted(row.tensor.shallow_clone(), kind));
        }
    }
    Ok(wanted)
}

/// Says which of its `rows` a stage will want, so that its first call is fetched ahead too.
pub(crate) fn announce<'r>(
    choices: &Choices,
    rows: impl IntoIterator<Item = &'r TensorEntry>,
) -> Result<()> {
    if let Some(Site { lookahead: Some(ahead), position, device, .. }) = &choices.site {
        ahead.register(*position, *device, &wanted(rows, Conversion::of(choices))?);
    }
    Ok(())
}

/// A module like `module`, whose table is `rows`, with bare copies of the weights that are [`wanted`].
fn with_fetched<M: ToDevice>(
    module: &M,
    rows: &[TensorEntry],
    site: &Site,
    conversion: Conversion,
) -> Result<M> {
    let wanted = wanted(rows, conversion)?;
    let early = site.lookahead.as_ref().and_then(|ahead| {
        ahead.register(site.position, site.device, &wanted);
        ahead.take(site.device, &wanted)
    });
    let copies = early.map_or_else(|| Lookahead::fetch(site.device, &wanted), Ok)?;
    let ids = wanted.iter().map(|Wanted(tensor, _)| Ok(inspect(tensor)?.id));
    let copies = FxHashMap::from_iter(ids.collect::<Result<Vec<_>>>()?.into_iter().zip(copies));
    let mut fetched = with_same_tensors(module)?;
    replace_by_id(&mut fetched, |id| Some((copies.get(&id)?, site.device)))?;
    Ok(fetched)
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
            if let Some(row) = original {
                leaf.set(&row.tensor, row.device);
            }
            Ok(())
        });
    }
}
