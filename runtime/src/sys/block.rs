//! Host memory for a result, from the heap or from the [pool](super::pool).

use std::alloc::{self, Layout};
use std::{ffi::c_void, ptr};

use smallvec::SmallVec;
use tch::Kind;
use torch_sys::C_tensor;

use super::bytes::Bytes;
use super::inspect::{TensorMeta, scalar_type};
use super::{Status, new_tensor, pool};
use crate::device::AnyDevice;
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

/// Below this many bytes in all, `malloc` keeps what is freed, and is quicker than the pool.
const POOLED: usize = 128 << 10;

/// A smaller result that outlived its neighbours would keep too much of a page alive.
const TINY: usize = 2 << 10;

/// So many results are likely to be a model, which is dropped whole, and then the tiny ones go with the rest.
const MANY: usize = 16;

pub(crate) struct Block {
    start: *mut u8,
    len: usize,
    backing: Backing,
}

enum Backing {
    Heap { allocation: *mut u8, layout: Layout },
    Pool,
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
        // Aligning by hand keeps to `malloc`'s fast path.
        let layout = Layout::array::<u8>(len.saturating_add(HOST_ALIGNMENT))
            .map_err(|_| out_of_memory(len))?;
        // SAFETY: the layout is not empty.
        let mut allocation = unsafe { alloc::alloc(layout) };
        if allocation.is_null() {
            pool::release_all();
            // SAFETY: as above.
            allocation = unsafe { alloc::alloc(layout) };
        }
        if allocation.is_null() {
            return Err(out_of_memory(len));
        }
        let start = allocation.wrapping_add(allocation.align_offset(HOST_ALIGNMENT));
        Ok(Self { start, len, backing: Backing::Heap { allocation, layout } })
    }

    /// Memory with arbitrary contents for results of these sizes in bytes, side by side where that helps.
    pub fn for_results(sizes: impl Iterator<Item = usize> + Clone) -> Result<SmallVec<Self, 4>> {
        let least = if sizes.clone().nth(MANY - 1).is_some() { 1 } else { TINY };
        let pooled = sizes.clone().filter(|&len| len >= least);
        let total = pooled.clone().map(aligned).fold(0, usize::saturating_add);
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        super::trim::before_allocating(total);
        if total < POOLED {
            return sizes.map(Self::heap).collect();
        }
        let (mut blocks, mut lengths) = (SmallVec::<_, 4>::new(), pooled.clone());
        let found = |address| {
            let (start, len) =
                (ptr::with_exposed_provenance_mut(address), lengths.next().unwrap_or(0));
            blocks.push(Self { start, len, backing: Backing::Pool });
        };
        if !pool::take(pooled.map(aligned), total, found) {
            return Err(out_of_memory(total));
        }
        let mut blocks = blocks.into_iter();
        sizes
            .map(|len| {
                (len >= least).then(|| blocks.next()).flatten().map_or_else(|| Self::heap(len), Ok)
            })
            .collect()
    }

    /// The same for one.
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self::for_results(std::iter::once(len))?.swap_remove(0))
    }

    /// Takes the first `len` bytes off a block that is large enough to be the pool's.
    pub fn split_off(&mut self, len: usize) -> Self {
        assert!(matches!(self.backing, Backing::Pool) && len <= self.len);
        let head = Self { start: self.start, len, backing: Backing::Pool };
        (self.start, self.len) =
            (self.start.wrapping_add(aligned(len)), aligned(self.len) - aligned(len));
        head
    }

    pub fn bytes(&self) -> Bytes<'_> {
        // SAFETY: the block owns `len` bytes at `start`, and hands out no reference to them.
        unsafe { Bytes::new(self.start, self.len) }
    }

    /// A tensor that owns the block.
    pub fn into_tensor(self, kind: Kind, form: Form<'_>, trainable: bool) -> Result<tch::Tensor> {
        let bytes = form.elements().saturating_mul(kind.elt_size_in_bytes());
        assert!(bytes <= self.len);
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
        let (data, scalar) = (self.start, scalar_type(kind));
        let lease = Box::into_raw(Box::new(self)).cast();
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
        let start = self.start.addr();
        // SAFETY: the memory came from there, with this layout or length.
        unsafe {
            match self.backing {
                Backing::Heap { allocation, layout } => alloc::dealloc(allocation, layout),
                Backing::Pool => pool::give_back(start..start + aligned(self.len)),
            }
        }
    }
}

fn aligned(len: usize) -> usize {
    len.checked_next_multiple_of(HOST_ALIGNMENT).unwrap_or(usize::MAX)
}

unsafe extern "C" fn release(lease: *mut c_void) {
    // SAFETY: libtorch calls a deleter once, with the context that `Block::into_tensor` boxed.
    drop(unsafe { Box::from_raw(lease.cast::<Block>()) });
}

/// A row-major tensor with arbitrary elements, in the memory that a move would choose for it.
pub(crate) fn allocate(sizes: &[i64], kind: Kind, device: AnyDevice) -> Result<tch::Tensor> {
    if !device.is_cpu() {
        return Ok(tch::Tensor::f_empty(sizes, (kind, device.into()))?);
    }
    let form = Form::RowMajor(sizes);
    let len = form.elements().saturating_mul(kind.elt_size_in_bytes());
    Block::new(len)?.into_tensor(kind, form, false)
}
