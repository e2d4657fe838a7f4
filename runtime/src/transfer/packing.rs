//! Which allocation each result goes in.

use std::{mem, ops::Range, sync::Arc};

use smallvec::SmallVec;
use tch::Kind;

use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::block::{Block, Form, HOST_ALIGNMENT};
use crate::sys::mapping::HUGE_PAGE;

/// The most that small results share, and so the most that one surviving result keeps alive.
const BUCKET: usize = 1 << 20;

/// What cuBLAS and cuDNN want for their fastest kernels.
const DEVICE_ALIGNMENT: usize = 256;

/// Results in order, grouped into allocations.
pub(super) struct Packing {
    /// The size of each allocation.
    pub blocks: SmallVec<[usize; 2]>,
    pub places: SmallVec<[Place; 4]>,
    paged: bool,
}

pub(super) struct Place {
    pub block: usize,
    pub bytes: Range<usize>,
}

impl Packing {
    fn new(sizes: impl Iterator<Item = usize>, alignment: usize, limit: usize) -> Self {
        let mut blocks = SmallVec::<[usize; 2]>::new();
        let place = |size: usize| {
            let start = blocks.last().and_then(|end| end.checked_next_multiple_of(alignment));
            let start =
                start.filter(|start| start.saturating_add(size) <= limit).unwrap_or_else(|| {
                    blocks.push(0);
                    0
                });
            let block = blocks.len() - 1;
            blocks[block] = start.saturating_add(size);
            Place { block, bytes: start..blocks[block] }
        };
        let places = sizes.map(place).collect();
        Self { blocks, places, paged: false }
    }

    pub fn for_device(sizes: impl Iterator<Item = usize>) -> Self {
        Self::new(sizes, DEVICE_ALIGNMENT, BUCKET)
    }

    /// Much data goes in one mapping of huge pages, which is given back page by page. Little goes
    /// on the heap, and so does one tensor of up to 32 MiB, such as a batch: glibc keeps freed
    /// blocks of that size, so the next one takes no page fault at all.
    pub fn for_host(sizes: impl Iterator<Item = usize> + Clone) -> Self {
        let (total, largest) = sizes
            .clone()
            .fold((0, 0), |(total, largest), size| (size.saturating_add(total), size.max(largest)));
        let paged = total - largest >= HUGE_PAGE / 4 || largest >= 32 << 20;
        Self { paged, ..Self::new(sizes, HOST_ALIGNMENT, if paged { usize::MAX } else { BUCKET }) }
    }

    /// Allocates the blocks on the host, and has `fill` write each result's bytes.
    pub fn fill_host(
        &self,
        fill: impl FnOnce(&mut dyn Iterator<Item = &mut [u8]>) -> Result<()>,
    ) -> Result<SmallVec<[Arc<Block>; 2]>> {
        let allocate = if self.paged { Block::pages } else { Block::heap };
        let mut blocks =
            self.blocks.iter().map(|&len| allocate(len)).collect::<Result<SmallVec<[_; 2]>>>()?;
        let places = self.places.chunk_by(|a, b| a.block == b.block);
        fill(&mut blocks.iter_mut().zip(places).flat_map(|(block, places)| {
            carve(block.bytes_mut(), places.iter().map(|place| place.bytes.clone()))
        }))?;
        Ok(blocks.into_iter().map(Arc::new).collect())
    }
}

/// A row-major tensor with arbitrary elements, in the memory that a move would choose for it.
pub(crate) fn allocate(sizes: &[i64], kind: Kind, device: AnyDevice) -> Result<tch::Tensor> {
    if !device.is_cpu() {
        return Ok(tch::Tensor::f_empty(sizes, (kind, device.into()))?);
    }
    let form = Form::RowMajor(sizes);
    let packing = Packing::for_host(std::iter::once(
        form.elements().saturating_mul(kind.elt_size_in_bytes()),
    ));
    packing.fill_host(|_| Ok(()))?[0].tensor(0, kind, form, false)
}

/// The parts of `bytes` at `ranges`, which ascend.
pub(super) fn carve(
    mut bytes: &mut [u8],
    ranges: impl Iterator<Item = Range<usize>>,
) -> impl Iterator<Item = &mut [u8]> {
    let mut passed = 0;
    ranges.map(move |range| {
        let (part, rest) = mem::take(&mut bytes)[range.start - passed..].split_at_mut(range.len());
        (bytes, passed) = (rest, range.end);
        part
    })
}
