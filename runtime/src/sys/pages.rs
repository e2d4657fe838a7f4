//! Memory from the system, and the size of its pages.
//!
//! Huge pages are usually the quickest to fill. But a virtual machine that hands free ones back to its host takes
//! several times longer over them than over small ones. So the size follows the times that are measured here.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use super::ranges::Ranges;

use crate::locked::Locked;

/// The size of a transparent huge page on x86-64, and on Arm with 4 KiB pages.
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// A huge page that is slow costs as much as several stretches of small ones, so less work than this tries none.
const WORTH_A_TRIAL: usize = 16 * HUGE_PAGE;

/// Huge pages are also quicker to use, so they may take this many times as long to fill.
const ALLOWANCE: f64 = 1.5;

struct Fresh {
    /// What has been mapped or emptied, and not written since.
    untouched: Ranges,
    huge: bool,
    /// The seconds that a stretch of small pages has lately taken, and a huge page.
    times: [Option<f64>; 2],
    /// After how many more stretches huge pages get another trial, and the gap before that one.
    until_trial: usize,
    gap: usize,
}

fn fresh() -> MutexGuard<'static, Fresh> {
    static FRESH: Mutex<Fresh> = Mutex::new(Fresh {
        untouched: Ranges::new(),
        huge: false,
        times: [None; 2],
        until_trial: 0,
        gap: 8,
    });
    FRESH.locked()
}

pub(super) fn page_size() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The pages of this `size` that lie wholly in `range`.
pub(super) fn whole(range: &Range<usize>, size: usize) -> Range<usize> {
    let start = range.start.next_multiple_of(size);
    start..(range.end / size * size).max(start)
}

fn pointer(address: usize) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address)
}

/// # Safety
/// Unless the advice leaves all contents as they are, nothing may be using the `pages`.
unsafe fn advise(pages: &Range<usize>, advice: c_int) {
    if !pages.is_empty() {
        // SAFETY: by the caller's guarantee. A system that lacks the advice ignores it.
        unsafe { libc::madvise(pointer(pages.start), pages.len(), advice) };
    }
}

#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn set_size(range: &Range<usize>, huge: bool) {
    #[cfg(target_os = "linux")]
    // SAFETY: this changes no byte.
    unsafe {
        advise(
            &whole(range, HUGE_PAGE),
            if huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE },
        );
    }
}

/// At least `len` new bytes, which start at a huge page.
pub(super) fn map(len: usize) -> Option<Range<usize>> {
    let len = len.checked_next_multiple_of(HUGE_PAGE)?;
    let (access, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: it asks for new memory anywhere.
    let start = unsafe {
        libc::mmap(std::ptr::null_mut(), len.checked_add(HUGE_PAGE)?, access, flags, -1, 0)
    };
    let start = (start != libc::MAP_FAILED).then(|| start.expose_provenance())?;
    let aligned = start.next_multiple_of(HUGE_PAGE);
    for spare in [start..aligned, aligned + len..start + len + HUGE_PAGE] {
        // SAFETY: nothing else knows of these pages.
        unsafe { unmap(&spare) };
    }
    let (range, mut fresh) = (aligned..aligned + len, fresh());
    set_size(&range, fresh.huge);
    fresh.untouched.insert(range.clone());
    Some(range)
}

/// Returns whether the `pages` are gone.
///
/// # Safety
/// They must come from [`map`], and nothing may use them again.
pub(super) unsafe fn unmap(pages: &Range<usize>) -> bool {
    fresh().untouched.remove(pages.clone());
    // SAFETY: by the caller's guarantee.
    pages.is_empty() || unsafe { libc::munmap(pointer(pages.start), pages.len()) } == 0
}

/// Gives the system back the memory of `pages`, which stay mapped.
///
/// # Safety
/// They must come from [`map`], and their contents must be of no use.
pub(super) unsafe fn empty(pages: &Range<usize>) {
    // SAFETY: by the caller's guarantee.
    unsafe { advise(pages, libc::MADV_DONTNEED) };
    fresh().untouched.insert(pages.clone());
}

/// Lets the system take the memory of `pages` whenever it needs it, until they are next written.
///
/// # Safety
/// As for [`empty`].
pub(super) unsafe fn offer(pages: &Range<usize>) {
    // SAFETY: by the caller's guarantee.
    unsafe { advise(pages, libc::MADV_FREE) };
}

/// Notes that `range` has been in use.
pub(super) fn set_touched(range: Range<usize>) {
    fresh().untouched.remove(range);
}

/// Gives memory to a `stretch` that is about to be written, if it has none: in one call, and not in a fault for
/// each page. It is part of a job of `total` bytes.
pub(crate) fn prepare(stretch: Range<usize>, total: usize) {
    let mut state = fresh();
    let Some(run) = state.untouched.around(stretch.start) else { return };
    let page = stretch.start / HUGE_PAGE * HUGE_PAGE;
    let is_whole = run.start <= page && page + HUGE_PAGE <= run.end;
    if is_whole && total >= WORTH_A_TRIAL && !state.huge && state.times[0].is_some() {
        state.until_trial = state.until_trial.saturating_sub(1);
        (state.until_trial == 0).then(|| state.choose(true));
    }
    let (huge, size) = (state.huge && is_whole, page_size());
    let start = if huge { page } else { stretch.start / size * size };
    let pages = start..stretch.end.next_multiple_of(if huge { HUGE_PAGE } else { size });
    state.untouched.remove(pages.clone());
    drop(state);

    let begun = Instant::now();
    #[cfg(target_os = "linux")]
    // SAFETY: this changes no byte.
    unsafe {
        advise(&pages, libc::MADV_POPULATE_WRITE);
    }
    if pages.len() >= HUGE_PAGE / 2 {
        fresh().note(huge, begun.elapsed().as_secs_f64() * HUGE_PAGE as f64 / pages.len() as f64);
    }
}

impl Fresh {
    fn choose(&mut self, huge: bool) {
        self.huge = huge;
        self.untouched
            .longest_first()
            .take_while(|run| run.len() >= HUGE_PAGE)
            .for_each(|run| set_size(&run, huge));
        self.times[1] = None;
    }

    fn note(&mut self, huge: bool, seconds: f64) {
        let lately = &mut self.times[usize::from(huge)];
        *lately = Some(lately.map_or(seconds, |earlier| 0.8 * earlier + 0.2 * seconds));
        let ([Some(small), Some(large)], true) = (self.times, huge && self.huge) else { return };
        if large > ALLOWANCE * small {
            self.gap = (self.gap * 4).min(512);
            self.until_trial = self.gap;
            self.choose(false);
        } else {
            self.gap = 8;
        }
    }
}
