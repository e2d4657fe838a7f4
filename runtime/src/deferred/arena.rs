//! Memory for tensors that a load is likely to fill. It costs nothing until it is written.

use std::{ops::Range, sync::Arc};

use tch::Kind;

use crate::error::Result;
use crate::sys::block::{Block, Form, HOST_ALIGNMENT};

/// Huge pages are quick to fill, but one that is partly used still takes 2 MiB. So a model's first
/// bytes, up to this many, come from the heap.
const HEAP_BYTES: usize = 16 << 20;

/// A tensor of fewer bytes always comes from the heap, so that alone it keeps no huge page alive.
const SMALL: usize = 64 << 10;

/// How much address space is mapped at a time.
const BLOCK: usize = 256 << 20;

#[derive(Default)]
pub(super) struct Arena {
    /// The size of all its tensors so far.
    total: usize,
    /// The last mapping, and its unused part.
    block: Option<(Arc<Block>, Range<usize>)>,
}

impl Arena {
    /// A row-major tensor with arbitrary contents.
    pub fn allocate(&mut self, sizes: &[i64], kind: Kind) -> Result<tch::Tensor> {
        let form = Form::RowMajor(sizes);
        let bytes = form.elements().saturating_mul(kind.elt_size_in_bytes());
        self.total = self.total.saturating_add(bytes);
        if bytes < SMALL || self.total <= HEAP_BYTES {
            return Arc::new(Block::heap(bytes)?).tensor(0, kind, form, false);
        }
        let (block, free) = match self.block.take().filter(|(_, free)| bytes <= free.len()) {
            Some(last) => self.block.insert(last),
            None => {
                let len = bytes.max(BLOCK);
                self.block.insert((Arc::new(Block::pages(len)?), 0..len))
            }
        };
        let tensor = block.tensor(free.start, kind, form, false)?;
        free.start = (free.start + bytes).next_multiple_of(HOST_ALIGNMENT).min(free.end);
        Ok(tensor)
    }
}
