//! Host memory on huge pages.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use memmap2::{MmapMut, UncheckedAdvice};

/// The size of a transparent huge page on x86-64, and on Arm with 4 KiB pages.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// The kernel zeroes every fresh page. So small mappings keep their pages and are reused, as long
/// as all such come to no more than this.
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
    warm: bool,
}

impl Mapping {
    /// Zeros that nothing has touched.
    pub fn fresh(len: usize) -> Option<Self> {
        Some(Self::on(map(len)?, false))
    }

    /// Memory with any contents, if the warm mappings have room for it.
    pub fn warm(len: usize) -> Option<Self> {
        let needed = len.checked_next_multiple_of(HUGE_PAGE)?;
        let mut warm = WARM.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(fits) = warm.spare.iter().position(|map| capacity(map) == needed) {
            return Some(Self::on(warm.spare.swap_remove(fits), true));
        }
        let spare: usize = warm.spare.iter().map(capacity).sum();
        if needed > WARM_BYTES - (warm.bytes - spare) {
            return None;
        }
        while needed > WARM_BYTES - warm.bytes {
            let oldest = warm.spare.remove(0);
            warm.bytes -= capacity(&oldest);
        }
        let map = map(len)?;
        warm.bytes += needed;
        Some(Self::on(map, true))
    }

    fn on(mut map: MmapMut, warm: bool) -> Self {
        let start = map.as_mut_ptr().wrapping_add(map.as_ptr().align_offset(HUGE_PAGE));
        Self { map: Some(map), start, warm }
    }

    /// Gives back the pages that lie wholly in `bytes`, which then read as zeros.
    pub fn vacate(&self, bytes: Range<usize>) {
        let Some(map) = self.map.as_ref().filter(|_| !self.warm) else { return };
        let page = page_size();
        let (first, end) = (bytes.start.next_multiple_of(page), bytes.end / page * page);
        if first < end {
            let offset = self.start.addr() - map.as_ptr().addr() + first;
            // SAFETY: the memory is reached only through raw pointers, so its contents may change.
            let _ = unsafe {
                map.unchecked_advise_range(UncheckedAdvice::DontNeed, offset, end - first)
            };
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.warm {
            WARM.lock().unwrap_or_else(PoisonError::into_inner).spare.extend(self.map.take());
        }
    }
}

pub(super) fn page_size() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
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
