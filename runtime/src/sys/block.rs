//! One allocation that several tensors share without being views of each other.
//!
//! Each tensor has its own storage object and version counter, so updating one in place does not
//! disturb another's backward pass. Each keeps the block's memory alive.

use std::alloc::{self, Layout};
use std::sync::Arc;
use std::{ffi::c_void, ops::Range, ptr, slice};

use tch::Kind;
use torch_sys::C_tensor;

use super::inspect::{Facts, inspect, scalar_type};
use super::mapping::{self, Mapping};
use super::{Status, bytes, new_tensor};
use crate::error::{Error, ErrorKind, Result};

unsafe extern "C" {
    fn tt_adopt(
        data: *mut u8,
        bytes: usize,
        lease: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
        home: *const C_tensor,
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
    Card(tch::Tensor),
}

// SAFETY: a block owns its memory, and libtorch frees a tensor on any thread.
unsafe impl Send for Block {}
// SAFETY: through `&Block`, only atomics are written, and the tensor's fixed metadata is read.
unsafe impl Sync for Block {}

/// The sizes and strides of a tensor whose elements fill one run of memory.
#[derive(Clone, Copy)]
pub(crate) enum Form<'a> {
    /// Those of this dense tensor.
    Like(&'a Facts<'a>),
    RowMajor(&'a [i64]),
}

impl Form<'_> {
    /// Saturates, so that no allocation can satisfy an absurd shape.
    pub fn elements(self) -> usize {
        match self {
            Self::Like(facts) => facts.elements as usize,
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

    /// Host memory on huge pages, where the system allows them, with arbitrary contents.
    pub fn pages(len: usize) -> Result<Self> {
        Self::mapped(Mapping::reused(len), len)
    }

    /// As [`pages`](Self::pages), but zeros that nothing has touched.
    pub fn untouched(len: usize) -> Result<Self> {
        Self::mapped(Mapping::fresh(len), len)
    }

    fn mapped(mapping: Option<Mapping>, len: usize) -> Result<Self> {
        let mapping = mapping.ok_or_else(|| out_of_memory(len))?;
        Ok(Self { start: mapping.start, len, backing: Backing::Mapped(mapping) })
    }

    /// Memory on `card`, from libtorch's allocator and for the current stream.
    pub fn on_card(len: usize, card: usize) -> Result<Self> {
        let bytes = bytes::allocate(len, card, false)?;
        Ok(Self { start: inspect(&bytes)?.data, len, backing: Backing::Card(bytes) })
    }

    /// The memory of a host block, to be written before it is read.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(!matches!(self.backing, Backing::Card(_)));
        // SAFETY: the block owns `len` host bytes at `start`. No tensor is on them, since each
        // would hold an `Arc` that rules out `&mut self`.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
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
            Form::Like(facts) => {
                assert!(facts.dense);
                (facts.sizes(), facts.strides().as_ptr())
            }
            Form::RowMajor(sizes) => (sizes, ptr::null()),
        };
        let (home, lease) = match &self.backing {
            Backing::Card(home) => (home.as_ptr(), ptr::null_mut()),
            _ => {
                let lease = Box::new(Lease::new(self, offset..offset + bytes));
                (ptr::null(), Box::into_raw(lease).cast())
            }
        };
        let (data, scalar) = (self.start.wrapping_add(offset), scalar_type(kind));
        // SAFETY: the elements are dense and lie in the block, as asserted. The bridge shares a
        // card's memory. A lease keeps the host's until `release` gets it, once, also on failure.
        unsafe {
            new_tensor(|out| {
                tt_adopt(
                    data,
                    bytes,
                    lease,
                    release,
                    home,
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
    pages: Range<usize>,
}

impl Lease {
    fn new(block: &Arc<Block>, bytes: Range<usize>) -> Self {
        let pages = match &block.backing {
            Backing::Mapped(mapping) => mapping.occupy(bytes),
            _ => 0..0,
        };
        Self { block: Arc::clone(block), pages }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Backing::Mapped(mapping) = &self.block.backing {
            mapping.vacate(self.pages.clone());
        }
    }
}

unsafe extern "C" fn release(lease: *mut c_void) {
    // SAFETY: libtorch calls a deleter once, with the context that `Block::tensor` boxed.
    drop(unsafe { Box::from_raw(lease.cast::<Lease>()) });
}
