//! Which host allocation each result goes in.
//!
//! One allocation for many results is faster than one for each, but a result that outlives the
//! others must keep little more than its own bytes alive.

use std::sync::Arc;

use smallvec::SmallVec;
use tch::Kind;

use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::block::{Block, Form, HOST_ALIGNMENT};
use crate::sys::bytes::Bytes;

/// From this many results on, they share a reused mapping (`Block::warm`), if one is free.
const MANY: usize = 16;

/// A smaller result would keep too much of a page that it shares.
const SMALL: usize = 64 << 10;

/// Below this many bytes glibc keeps freed blocks, so that the next batch takes no page fault at all.
const PAGED: usize = 32 << 20;

/// One result's memory.
pub(super) struct Allocation {
    block: Arc<Block>,
    offset: usize,
    len: usize,
}

impl Allocation {
    pub fn bytes(&self) -> Bytes<'_> {
        self.block.bytes().slice(self.offset..self.offset + self.len)
    }

    pub fn tensor(&self, kind: Kind, form: Form<'_>, trainable: bool) -> Result<tch::Tensor> {
        self.block.tensor(self.offset, kind, form, trainable)
    }
}

fn aligned(len: usize) -> usize {
    len.checked_next_multiple_of(HOST_ALIGNMENT).unwrap_or(usize::MAX)
}

/// Memory with any contents for results of these sizes in bytes, which may be `brief` in their use.
pub(super) fn place(
    sizes: impl Iterator<Item = usize> + Clone,
    brief: bool,
) -> Result<SmallVec<[Allocation; 4]>> {
    let total_from = |least| {
        sizes.clone().filter(|&len| len >= least).map(aligned).fold(0, usize::saturating_add)
    };
    let many = (brief || sizes.clone().nth(MANY - 1).is_some()) && total_from(0) >= SMALL;
    // The block that results share, and the size of the least that does.
    let shared = match many.then(|| Block::warm(total_from(0))).flatten() {
        Some(warm) => Some((Arc::new(warm), 0)),
        None if total_from(SMALL) >= PAGED => {
            Some((Arc::new(Block::pages(total_from(SMALL))?), SMALL))
        }
        None => None,
    };
    let mut end = 0;
    let place = |len| match &shared {
        Some((block, least)) if len >= *least => {
            end += aligned(len);
            Ok(Allocation { block: Arc::clone(block), offset: end - aligned(len), len })
        }
        _ => Ok(Allocation { block: Arc::new(Block::heap(len)?), offset: 0, len }),
    };
    sizes.map(place).collect()
}

/// A row-major tensor with arbitrary elements, in the memory that a move would choose for it.
pub(crate) fn allocate(sizes: &[i64], kind: Kind, device: AnyDevice) -> Result<tch::Tensor> {
    if !device.is_cpu() {
        return Ok(tch::Tensor::f_empty(sizes, (kind, device.into()))?);
    }
    let form = Form::RowMajor(sizes);
    let len = form.elements().saturating_mul(kind.elt_size_in_bytes());
    place(std::iter::once(len), false)?[0].tensor(kind, form, false)
}
