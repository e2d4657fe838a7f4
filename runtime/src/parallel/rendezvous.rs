//! Agreeing on a name for this attempt at a job.
//!
//! `torchrun`'s store outlives a restart, with the addresses of dead processes in it, and agents
//! count their restarts apart. So each rank leaves a random ticket under its number. Rank 0 answers
//! whichever ticket it finds there with a new name, until that rank has confirmed it.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, Result};
use crate::sys::group::Store;

/// A prefix for the store's keys that all ranks share, and that no earlier attempt has used.
pub(super) fn fresh_prefix(
    store: &Store,
    rank: usize,
    size: usize,
    timeout: Duration,
) -> Result<String> {
    let ticket = format!("typetorch/{:016x}", RandomState::new().hash_one(std::process::id()));
    if rank > 0 {
        store.set(&format!("typetorch/ticket/{rank}"), &ticket)?;
        let prefix = store.get(&format!("{ticket}/answer"))?;
        store.set(&format!("{prefix}/confirmed/{rank}"), "")?;
        return Ok(prefix);
    }
    let (started, mut waiting) = (Instant::now(), Vec::from_iter(1..size));
    while let Some(&first) = waiting.first() {
        if started.elapsed() > timeout {
            return Err(Error::new(
                ErrorKind::Replica,
                format!("rank {first} did not come in {timeout:?}"),
            ));
        }
        for other in std::mem::take(&mut waiting) {
            if store.has(&format!("{ticket}/confirmed/{other}"))? {
                continue;
            }
            let theirs = format!("typetorch/ticket/{other}");
            if store.has(&theirs)? {
                store.set(&format!("{}/answer", store.get(&theirs)?), &ticket)?;
            }
            waiting.push(other);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(ticket)
}
