//! What the kernel knows about memory.

/// True if no page under `bytes`, a part of an anonymous mapping, was ever read or written.
/// False where the system cannot say.
pub(crate) fn untouched(bytes: &[u8]) -> bool {
    unsafe extern "C" {
        safe fn getpagesize() -> std::ffi::c_int;
        fn mincore(start: *const u8, len: usize, resident: *mut u8) -> std::ffi::c_int;
    }
    if bytes.is_empty() {
        return true;
    }
    let page = getpagesize() as usize;
    let lead = bytes.as_ptr().addr() % page;
    let (start, len) = (bytes.as_ptr().wrapping_sub(lead), lead + bytes.len());
    let mut resident = vec![0u8; len.div_ceil(page)];
    // SAFETY: `mincore` reads no memory, and writes one byte for each page, as `resident` has.
    let answered = unsafe { mincore(start, len, resident.as_mut_ptr()) } == 0;
    // Linux maps a page at the first read too, and counts it as resident.
    cfg!(target_os = "linux") && answered && resident.iter().all(|page| page & 1 == 0)
}
