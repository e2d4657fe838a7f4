//! Host memory that several tensors can share without being views of each other.
//!
//! Each tensor has its own storage object and version counter, so updating one in place does not
//! disturb another's backward pass. Each keeps the block's memory alive.

use std::alloc::{self, Layout};
use std::sync::Arc;
use std::{ffi::c_void, ops::Range, ptr};

use tch::Kind;
use torch_sys::C_tensor;

use super::bytes::Bytes;
use super::inspect::{TensorMeta, scalar_type};
use super::mapping::{self, Mapping};
use super::{Status, new_tensor};
use crate::error::{Error, ErrorKind, Result};

unsafe extern "C" {
    fn tt_adopt(
        data: *mut u8,
        bytes: usize,
        lease: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
        scalar_type: i8,
        sizes: *const i64,
        strides: *const i64,
        rank: usize,
        trainable: bool,
        out: *mut *mut C_tensor,
    ) -> Status;
}

/// The alignment of libtorch's own host tensors.
pub(crate) const HOST_ALIGNMENT: usize = 64;

pub(crate) struct Block {
    start: *mut u8,
    len: usize,
    backing: Backing,
}

enum Backing {
    Heap { allocation: *mut u8, layout: Layout },
    Mapped(Mapping),
}

// SAFETY: a block owns its memory.
unsafe impl Send for Block {}
// SAFETY: its fields are only read, and its memory is reached only through raw pointers.
unsafe impl Sync for Block {}

/// The sizes and strides of a tensor whose elements fill one run of memory.
#[derive(Clone, Copy)]
pub(crate) enum Form<'a> {
    /// Those of this dense tensor.
    Like(&'a TensorMeta<'a>),
    RowMajor(&'a [i64]),
}

impl Form<'_> {
    /// Saturates, so that no allocation can satisfy an absurd shape.
    pub fn elements(self) -> usize {
        match self {
            Self::Like(meta) => meta.elements as usize,
            Self::RowMajor(sizes) => {
                sizes.iter().fold(1, |n, &size| n.saturating_mul(size as usize))
            }
        }
    }
}

#[cold]
fn out_of_memory(len: usize) -> Error {
    Error::new(ErrorKind::OutOfMemory, format!("out of memory: the host refused {len} bytes"))
}

impl Block {
    /// Host memory from the global allocator, with arbitrary contents.
    pub fn heap(len: usize) -> Result<Self> {
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        super::trim::before_allocating(len);
        // Aligning by hand keeps to `malloc`'s fast path.
        let layout = Layout::array::<u8>(len.saturating_add(HOST_ALIGNMENT))
            .map_err(|_| out_of_memory(len))?;
        // SAFETY: the layout is not empty.
        let allocation = unsafe { alloc::alloc(layout) };
        if allocation.is_null() {
            return Err(out_of_memory(len));
        }
        let start = allocation.wrapping_add(allocation.align_offset(HOST_ALIGNMENT));
        mapping::prefer_huge_pages(start, len);
        Ok(Self { start, len, backing: Backing::Heap { allocation, layout } })
    }

    /// Zeros that nothing has touched, on huge pages where the system allows them. A tensor on them
    /// gives its pages back when it is dropped.
    pub fn pages(len: usize) -> Result<Self> {
        Mapping::fresh(len).map(|mapping| Self::on(mapping, len)).ok_or_else(|| out_of_memory(len))
    }

    /// Pages that are kept for reuse, with arbitrary contents. `None` once too many are in use.
    pub fn warm(len: usize) -> Option<Self> {
        Mapping::warm(len).map(|mapping| Self::on(mapping, len))
    }

    fn on(mapping: Mapping, len: usize) -> Self {
        Self { start: mapping.start, len, backing: Backing::Mapped(mapping) }
    }

    pub fn bytes(&self) -> Bytes<'_> {
        // SAFETY: the block owns `len` bytes at `start`, and hands out no reference to them.
        unsafe { Bytes::new(self.start, self.len) }
    }

    /// A tensor on the bytes from `offset` on.
    pub fn tensor(
        self: &Arc<Self>,
        offset: usize,
        kind: Kind,
        form: Form<'_>,
        trainable: bool,
    ) -> Result<tch::Tensor> {
        let width = kind.elt_size_in_bytes();
        let bytes = form.elements().saturating_mul(width);
        assert!(offset.is_multiple_of(width) && offset.saturating_add(bytes) <= self.len);
        let (sizes, strides) = match form {
            Form::Like(meta) => {
                assert!(meta.dense);
                (meta.sizes(), meta.strides().as_ptr())
            }
            Form::RowMajor(sizes) => {
                assert!(sizes.iter().all(|&size| size >= 0));
                (sizes, ptr::null())
            }
        };
        let lease = Lease { block: Arc::clone(self), bytes: offset..offset + bytes };
        let lease = Box::into_raw(Box::new(lease)).cast();
        let (data, scalar) = (self.start.wrapping_add(offset), scalar_type(kind));
        // SAFETY: the elements are dense and lie in the block, as asserted. The lease keeps them
        // valid until the bridge passes it to `release`, which it does once, also on failure.
        unsafe {
            new_tensor(|out| {
                tt_adopt(
                    data,
                    bytes,
                    lease,
                    release,
                    scalar,
                    sizes.as_ptr(),
                    strides,
                    sizes.len(),
                    trainable,
                    out,
                )
            })
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if let Backing::Heap { allocation, layout } = self.backing {
            // SAFETY: `heap` allocated it with this layout.
            unsafe { alloc::dealloc(allocation, layout) }
        }
    }
}

struct Lease {
    block: Arc<Block>,
    bytes: Range<usize>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Backing::Mapped(mapping) = &self.block.backing {
            mapping.vacate(self.bytes.clone());
        }
    }
}

unsafe extern "C" fn release(lease: *mut c_void) {
    // SAFETY: libtorch calls a deleter once, with the context that `Block::tensor` boxed.
    drop(unsafe { Box::from_raw(lease.cast::<Lease>()) });
}
