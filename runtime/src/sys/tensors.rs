//! Tensors that tch cannot make: aliases, pinned buffers and weak handles.

use std::ffi::c_void;

use tch::Kind;
use torch_sys::C_tensor;

use super::inspect::{Id, TensorMeta, scalar_type};
use super::{Status, check, new_tensor};
use crate::error::Result;

type Out = *mut *mut C_tensor;

unsafe extern "C" {
    fn tt_alias(tensor: Id, scalar_type: i8, offset: i64, length: i64, out: Out) -> Status;
    fn tt_pinned(bytes: i64, out: Out) -> Status;
    fn tt_downgrade(tensor: *const C_tensor) -> *mut c_void;
    fn tt_upgrade(weak: *const c_void) -> *mut C_tensor;
    fn tt_free_weak(weak: *mut c_void);
    fn tt_wrap_allocation(tensor: *const C_tensor) -> Status;
}

impl TensorMeta<'_> {
    /// A vector of `kind` on this tensor's storage, unknown to autograd. `offset` counts elements
    /// of `kind` from the storage's start.
    pub fn alias(&self, kind: Kind, offset: usize, length: usize) -> Result<tch::Tensor> {
        assert!(self.strided);
        // SAFETY: `id` is the address of the borrowed tensor's `TensorImpl`; the bridge checks the bounds.
        unsafe {
            new_tensor(|out| {
                tt_alias(self.id, scalar_type(kind), offset as i64, length as i64, out)
            })
        }
    }

    /// The elements of a dense tensor as a vector, in the order of its strides.
    pub fn flat(&self) -> Result<tch::Tensor> {
        // An empty view may start past the end of its storage.
        let offset = if self.elements == 0 { 0 } else { self.offset as usize };
        self.alias(self.kind()?, offset, self.elements as usize)
    }

    /// The same as a vector of bytes.
    pub fn flat_bytes(&self) -> Result<tch::Tensor> {
        Ok(self.flat()?.f_view_dtype(Kind::Uint8)?)
    }
}

/// A tensor of `len` page-locked host bytes, which cards can copy to and from without blocking.
///
/// It must outlive those copies: libtorch does not keep it for them.
pub(crate) fn pinned(len: usize) -> Result<tch::Tensor> {
    // SAFETY: the bridge writes a new tensor to `out` unless it fails.
    unsafe { new_tensor(|out| tt_pinned(len as i64, out)) }
}

/// As `empty_strided` on a card, for a tensor that several streams will use. Unlike libtorch's own,
/// it can be dropped after a kernel has failed.
pub(crate) fn empty_for_streams(
    like: &TensorMeta<'_>,
    place: (Kind, tch::Device),
) -> Result<tch::Tensor> {
    let tensor = tch::Tensor::f_empty_strided(like.sizes(), like.strides(), place)?;
    // SAFETY: the tensor is live, and nothing else has its storage.
    check(unsafe { tt_wrap_allocation(tensor.as_ptr()) })?;
    Ok(tensor)
}

/// A handle that keeps no elements alive.
pub(crate) struct WeakTensor(*mut c_void);

// SAFETY: it is a pointer with an atomic count.
unsafe impl Send for WeakTensor {}

impl WeakTensor {
    pub fn new(tensor: &tch::Tensor) -> Self {
        // SAFETY: the tensor is live.
        Self(unsafe { tt_downgrade(tensor.as_ptr()) })
    }

    /// The tensor, unless it is gone.
    pub fn upgrade(&self) -> Option<tch::Tensor> {
        // SAFETY: the pointer is owned, and the bridge returns a new tensor.
        Some(unsafe { tch::Tensor::from_ptr(tt_upgrade(self.0)) }).filter(tch::Tensor::defined)
    }
}

impl Drop for WeakTensor {
    fn drop(&mut self) {
        // SAFETY: the pointer is owned, and freed only here.
        unsafe { tt_free_weak(self.0) }
    }
}

/// A handle that several threads may read at once.
pub(crate) struct SyncTensor(tch::Tensor);

// SAFETY: a handle is a counted pointer that only `&mut` changes. Through `&`, a thread can do no
// more than with a handle of its own from `shallow_clone`, and tch lets those be sent.
unsafe impl Sync for SyncTensor {}

impl SyncTensor {
    pub fn new(tensor: tch::Tensor) -> Self {
        Self(tensor)
    }

    pub fn into_inner(self) -> tch::Tensor {
        self.0
    }
}

impl std::ops::Deref for SyncTensor {
    type Target = tch::Tensor;

    fn deref(&self) -> &tch::Tensor {
        &self.0
    }
}
