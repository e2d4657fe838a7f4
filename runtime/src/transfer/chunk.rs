//! Cuts a list of vectors (tensors flattened to one axis) into chunks that each fit a buffer.

use std::ops::Range;

use crate::error::Result;
use crate::sys::inspect::inspect;

/// The size of a staging buffer, in bytes.
pub(super) const BUFFER: usize = 16 << 20;

/// Parts of consecutive vectors, laid end to end.
pub(crate) struct Chunk {
    pub windows: Vec<Window>,
    /// How many elements they have in all.
    pub len: usize,
}

/// Some elements of one vector.
pub(crate) struct Window {
    pub vector: usize,
    pub elements: Range<usize>,
    /// Where they start in the chunk.
    pub at: usize,
}

/// The chunks of `vectors`, of up to `capacity` elements each.
pub(crate) fn cut<'a>(
    vectors: impl IntoIterator<Item = &'a tch::Tensor>,
    capacity: usize,
) -> Vec<Chunk> {
    let mut chunks = Vec::<Chunk>::new();
    for (vector, length) in vectors.into_iter().map(tch::Tensor::numel).enumerate() {
        let mut start = 0;
        while start < length {
            let chunk = match chunks.last_mut() {
                Some(open) if open.len < capacity => open,
                _ => chunks.push_mut(Chunk { windows: Vec::new(), len: 0 }),
            };
            let end = length.min(start + capacity - chunk.len);
            chunk.windows.push(Window { vector, elements: start..end, at: chunk.len });
            chunk.len += end - start;
            start = end;
        }
    }
    chunks
}

impl Chunk {
    /// Each window, as a part of its own vector among `vectors`.
    pub fn windows_of(&self, vectors: &[tch::Tensor]) -> Result<Vec<tch::Tensor>> {
        let part = |window: &Window| slice(&vectors[window.vector], window.elements.clone());
        self.windows.iter().map(part).collect()
    }

    /// Each window, as a part of a vector that holds the whole chunk.
    pub fn split(&self, whole: &tch::Tensor) -> Result<Vec<tch::Tensor>> {
        let part = |window: &Window| slice(whole, window.at..window.at + window.elements.len());
        self.windows.iter().map(part).collect()
    }
}

fn slice(vector: &tch::Tensor, elements: Range<usize>) -> Result<tch::Tensor> {
    let meta = inspect(vector)?;
    meta.alias(meta.kind()?, meta.offset as usize + elements.start, elements.len())
}
