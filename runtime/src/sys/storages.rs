//! The memory that a tensor keeps alive.

use torch_sys::C_tensor;

use super::inspect::Id;
use super::{Status, check};
use crate::error::Result;

unsafe extern "C" {
    fn tt_storages(tensor: *const C_tensor, out: *mut Storage) -> Status;
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Storage {
    pub id: Id,
    pub bytes: usize,
    /// How many tensors are on it. All handles on one tensor count as one.
    pub users: usize,
}
assert_layout!(Storage: 24, bytes: 8, users: 16);

/// One for an ordinary tensor, up to three for a sparse one, and none for an undefined one.
pub(crate) fn storages(tensor: &tch::Tensor) -> Result<impl Iterator<Item = Storage> + use<>> {
    let mut found = [Storage::default(); 3];
    // SAFETY: the pointer is to a live tensor, and the bridge writes at most three entries.
    check(unsafe { tt_storages(tensor.as_ptr(), found.as_mut_ptr()) })?;
    Ok(found.into_iter().filter(|storage| storage.id != 0))
}
