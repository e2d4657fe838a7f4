//! Tensors that a stage may write on a copy, and whose elements something else has too, such as one layer's
//! slice of a cache for all. What is written to the copy must reach them.

use rustc_hash::FxHashMap;

use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::inspect::{Id, inspect};
use crate::sys::storages::storages;
use crate::tree::{Moves, TensorEntry, Tree, replace_by_id};

#[derive(Default)]
pub struct SharedCopies(FxHashMap<Id, Pair>);

struct Pair {
    original: tch::Tensor,
    device: AnyDevice,
    copy: tch::Tensor,
    version: u32,
}

impl SharedCopies {
    /// For each of the `rows` of a value, whether more than that value and this one table has its elements.
    pub(super) fn find(rows: &[TensorEntry]) -> Result<Vec<bool>> {
        // For each storage, the tensors and the handles that are not accounted for.
        let mut others = FxHashMap::<Id, i64>::default();
        for row in rows {
            let users = storages(&row.tensor)?.map(|storage| storage.users as i64).sum();
            let first = if row.tie.is_none() { i64::from(row.meta()?.handles) - 1 } else { 0 };
            *others.entry(row.memory).or_insert(users) += first - 2;
        }
        Ok(rows.iter().map(|row| others[&row.memory] > 0).collect())
    }

    /// Notes that `copy` stands for `original`, unless it is that.
    pub(super) fn add(&mut self, original: &TensorEntry, copy: &TensorEntry) -> Result<()> {
        let meta = copy.meta()?;
        if meta.id != original.meta()?.id {
            let (device, version) = (original.device, meta.version);
            let [original, copy] = [original, copy].map(|row| row.tensor.shallow_clone());
            self.0.insert(meta.id, Pair { original, device, copy, version });
        }
        Ok(())
    }

    /// Gives the originals what was written to their copies, and puts them back in `value`.
    pub(super) fn write_back(&self, value: &mut impl Tree<Moves>) -> Result<()> {
        for Pair { original, copy, version, .. } in self.0.values() {
            if inspect(copy).is_ok_and(|meta| meta.version != *version || meta.inference) {
                original.shallow_clone().f_copy_(copy)?;
            }
        }
        replace_by_id(value, |id| self.0.get(&id).map(|pair| (&pair.original, pair.device)))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
