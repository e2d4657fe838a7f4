//! Gives the system back the free parts of a heap that keeps growing.
//!
//! A small tensor that outlives its batch lies between the large ones in glibc's heap. Their memory
//! then cannot merge, is slightly too small for the next batch, and stays resident for good.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A thread looks at the heap after allocating this many bytes, and less growth is left alone.
const STEP: usize = 16 << 20;

/// The size of the process's data at the last trim. A program whose size is steady has no more.
static TRIMMED_AT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

/// Counts `len` bytes of results, whose sources are likely to have come from the heap.
#[inline]
pub(super) fn before_allocating(len: usize) {
    let allocated = ALLOCATED.get().saturating_add(len);
    ALLOCATED.set(if allocated < STEP { allocated } else { 0 });
    if allocated >= STEP {
        trim_if_grown();
    }
}

#[cold]
fn trim_if_grown() {
    let last = TRIMMED_AT.load(Relaxed);
    // A trim visits every free part, so trims must get rarer as the heap grows.
    if let Some(size) = data_size().filter(|&size| size >= last + STEP.max(last / 128)) {
        TRIMMED_AT.store(size, Relaxed);
        // SAFETY: it only releases memory that `malloc` holds as free.
        unsafe { libc::malloc_trim(0) };
    }
}

/// The bytes of the process's private, writable mappings.
fn data_size() -> Option<usize> {
    let sizes = std::fs::read_to_string("/proc/self/statm").ok()?;
    Some(sizes.split(' ').nth(5)?.parse::<usize>().ok()? * super::pages::page_size())
}
