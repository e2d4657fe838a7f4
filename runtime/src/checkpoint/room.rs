//! Finds out whether a save has room to work. Rust ends the process when an allocation fails.

use std::io;

use memmap2::MmapMut;

use crate::error::{Error, ErrorKind, Result};

/// How many separate mappings are tried, since a process also has a limit on their number.
const MAPPINGS: usize = 16;

/// Fails unless the process can map `bytes` more.
pub(super) fn require(bytes: usize) -> Result<()> {
    let try_all = || -> io::Result<()> {
        let mut held = [const { None }; MAPPINGS / 2];
        for pair in &mut held {
            // The kernel would merge neighbours that had the same permissions.
            let writable = MmapMut::map_anon(bytes.div_ceil(MAPPINGS / 2))?;
            *pair = Some((writable, MmapMut::map_anon(1)?.make_read_only()?));
        }
        Ok(())
    };
    try_all().map_err(|_| {
        let needed = bytes.div_ceil(1 << 20);
        let message = format!(
            "out of memory: a save needs {needed} MiB of address space, and the process is at its \
             limit (`ulimit -v` or `vm.max_map_count`); nothing was written"
        );
        Error::new(ErrorKind::OutOfMemory, message)
    })
}
