//! Host memory on huge pages, given back page by page.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

use memmap2::MmapMut;

/// The size of a transparent huge page on x86-64, and on Arm with 4 KiB pages.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Batches come and go many times a second, and the kernel zeroes every fresh page. So small
/// mappings keep their pages and are reused, as long as all such come to no more than this.
const WARM_BYTES: usize = 32 << 20;

struct Warm {
    /// The size of all warm mappings, in use or not.
    bytes: usize,
    spare: Vec<MmapMut>,
}

static WARM: Mutex<Warm> = Mutex::new(Warm { bytes: 0, spare: Vec::new() });

/// The bytes that a mapping has for use, after one page's worth to align them.
fn capacity(map: &MmapMut) -> usize {
    map.len() - HUGE_PAGE
}

pub(super) struct Mapping {
    /// `None` only while it is dropped.
    map: Option<MmapMut>,
    pub start: *mut u8,
    /// How many tensors are on each page; `None` for a warm mapping.
    tenants: Option<Box<[AtomicU32]>>,
}

impl Mapping {
    /// Zeros that nothing has touched.
    pub fn fresh(len: usize) -> Option<Self> {
        let map = map(len)?;
        let tenants = (0..len.div_ceil(HUGE_PAGE)).map(|_| AtomicU32::new(0)).collect();
        Some(Self::on(map, Some(tenants)))
    }

    /// Memory with any contents.
    pub fn reused(len: usize) -> Option<Self> {
        let needed = len.checked_next_multiple_of(HUGE_PAGE)?;
        let mut warm = WARM.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(fits) = warm.spare.iter().position(|map| capacity(map) == needed) {
            return Some(Self::on(warm.spare.swap_remove(fits), None));
        }
        let spare: usize = warm.spare.iter().map(capacity).sum();
        if needed > WARM_BYTES - (warm.bytes - spare) {
            return Self::fresh(len);
        }
        while needed > WARM_BYTES - warm.bytes {
            let oldest = warm.spare.remove(0);
            warm.bytes -= capacity(&oldest);
        }
        let map = map(len)?;
        warm.bytes += needed;
        Some(Self::on(map, None))
    }

    fn on(mut map: MmapMut, tenants: Option<Box<[AtomicU32]>>) -> Self {
        let start = map.as_mut_ptr().wrapping_add(map.as_ptr().align_offset(HUGE_PAGE));
        Self { map: Some(map), start, tenants }
    }

    /// Notes a tensor on `bytes`, and returns the pages to [`vacate`](Self::vacate) after it.
    pub fn occupy(&self, bytes: Range<usize>) -> Range<usize> {
        let Some(tenants) = self.tenants.as_ref().filter(|_| !bytes.is_empty()) else {
            return 0..0;
        };
        let pages = bytes.start / HUGE_PAGE..bytes.end.div_ceil(HUGE_PAGE);
        for page in &tenants[pages.clone()] {
            page.fetch_add(1, Ordering::Relaxed);
        }
        pages
    }

    /// Gives back those of a dropped tensor's `pages` that no other tensor is on.
    pub fn vacate(&self, pages: Range<usize>) {
        let (Some(map), Some(tenants)) = (&self.map, &self.tenants) else { return };
        // Only the first and last page can have other tenants, so the vacated ones are one run.
        let mut vacated = pages.filter(|&page| tenants[page].fetch_sub(1, Ordering::AcqRel) == 1);
        let Some(first) = vacated.next() else { return };
        let offset = self.start.addr() - map.as_ptr().addr() + first * HUGE_PAGE;
        let len = (1 + vacated.count()) * HUGE_PAGE;
        // SAFETY: no tensor is left on these pages, so nothing sees them turn to zeros.
        let _ =
            unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, offset, len) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.tenants.is_none() {
            WARM.lock().unwrap_or_else(PoisonError::into_inner).spare.extend(self.map.take());
        }
    }
}

fn map(len: usize) -> Option<MmapMut> {
    let map =
        MmapMut::map_anon(len.checked_next_multiple_of(HUGE_PAGE)?.checked_add(HUGE_PAGE)?).ok()?;
    // A last page that would stay mostly empty is left to small pages.
    let start = map.as_ptr().wrapping_add(map.as_ptr().align_offset(HUGE_PAGE));
    prefer_huge_pages(start, (len + HUGE_PAGE * 7 / 8) / HUGE_PAGE * HUGE_PAGE);
    Some(map)
}

/// Asks for huge pages wherever a whole one fits in the `len` bytes from `start`.
#[inline]
pub(super) fn prefer_huge_pages(start: *const u8, len: usize) {
    let skip = start.align_offset(HUGE_PAGE);
    let whole = len.saturating_sub(skip) / HUGE_PAGE * HUGE_PAGE;
    #[cfg(target_os = "linux")]
    if whole > 0 {
        // SAFETY: this advice changes no byte of any memory.
        unsafe {
            libc::madvise(start.wrapping_add(skip).cast_mut().cast(), whole, libc::MADV_HUGEPAGE)
        };
    }
}
