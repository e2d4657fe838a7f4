//! Memory for tensors that a load is likely to fill. It costs nothing until it is written.

use tch::Kind;

use crate::error::Result;
use crate::sys::block::{Block, Form};

/// A tensor of fewer bytes always comes from the heap, so that alone it keeps no huge page alive.
const SMALL: usize = 64 << 10;

/// How much address space is set aside at a time.
const BLOCK: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Arena {
    /// What is left of the last block.
    rest: Option<Block>,
}

impl Arena {
    /// A row-major tensor with arbitrary contents.
    pub fn allocate(&mut self, sizes: &[i64], kind: Kind) -> Result<tch::Tensor> {
        let form = Form::RowMajor(sizes);
        let bytes = form.elements().saturating_mul(kind.elt_size_in_bytes());
        if bytes < SMALL {
            return Block::heap(bytes)?.into_tensor(kind, form, false);
        }
        let rest = self.rest.take().filter(|rest| bytes <= rest.bytes().len());
        let rest = rest.map_or_else(|| Block::new(bytes.max(BLOCK)), Ok)?;
        self.rest.insert(rest).split_off(bytes).into_tensor(kind, form, false)
    }
}
