//! Copies and casts into host memory, on several threads.

use std::sync::atomic::{AtomicBool, Ordering};

use tch::Kind;

use super::overflow::can_overflow;
use crate::error::Result;
use crate::sys::block::{Block, HOST_ALIGNMENT};
use crate::sys::bytes::Bytes;
use crate::sys::medium::Medium;
use crate::sys::pages::{self, HUGE_PAGE};
use crate::sys::{remainders, threads};

/// Less work than this is not worth waking a thread for.
const SMALLEST_TASK: usize = 64 << 10;

/// Elements are gathered for a cast in pieces of this many bytes, which stay in a core's cache.
const SCRATCH: usize = 128 << 10;

/// A cast of at least this many bytes is worth a kernel call of its own.
const OWN_CAST: usize = 16 << 10;

/// Where bytes come from.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Memory(Bytes<'a>),
    File { file: &'a Medium<'a>, offset: u64 },
}

impl Source<'_> {
    pub(super) fn skip(self, bytes: usize) -> Self {
        match self {
            Self::Memory(all) => Self::Memory(all.split_at(bytes).1),
            Self::File { file, offset } => Self::File { file, offset: offset + bytes as u64 },
        }
    }

    /// Whether this is a file, in which `next` begins `bytes` further on.
    pub(super) fn meets(self, bytes: usize, next: Self) -> bool {
        matches!((self, next), (Self::File { file, offset }, Self::File { file: other, offset: start })
            if std::ptr::eq(file, other) && offset + bytes as u64 == start)
    }

    fn read(self, to: Bytes<'_>) -> Result<()> {
        match self {
            Self::Memory(from) => to.copy_from(from),
            Self::File { file, offset } => file.fill(to, offset),
        }
    }
}

/// A change of dtype, which may be none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Cast {
    pub from: Kind,
    pub to: Kind,
}

impl Cast {
    /// How many source bytes give `bytes` of result.
    fn source_len(self, bytes: usize) -> usize {
        bytes / self.to.elt_size_in_bytes() * self.from.elt_size_in_bytes()
    }

    /// The narrower of the two dtypes: the one to send between devices.
    pub fn narrower(self) -> Kind {
        if self.to.elt_size_in_bytes() < self.from.elt_size_in_bytes() {
            self.to
        } else {
            self.from
        }
    }
}

/// Memory to fill, and where from.
#[derive(Clone, Copy)]
pub(super) struct Fill<'a> {
    pub to: Bytes<'a>,
    pub from: Source<'a>,
}

impl Fill<'_> {
    /// Splits off up to `bytes` of the result.
    fn take(&mut self, bytes: usize, cast: Cast) -> Self {
        let bytes = bytes.min(self.to.len());
        let (head, rest) = self.to.split_at(bytes);
        let head = Self { to: head, from: self.from };
        *self = Self { to: rest, from: self.from.skip(cast.source_len(bytes)) };
        head
    }
}

/// Carries out `fills`, which are fastest in order of address.
///
/// Returns whether a cast that can overflow gave an infinity. That is found while the results are in
/// the cache.
pub(super) fn fill(fills: &[Fill<'_>], cast: Cast) -> Result<bool> {
    fill_for(false, fills, cast)
}

/// The same. If the results are for `use_at_once`, each thread writes the part of each that a kernel will have
/// it read.
pub(super) fn fill_for(use_at_once: bool, fills: &[Fill<'_>], cast: Cast) -> Result<bool> {
    let (watched, infinite) = (can_overflow(cast.from, cast.to), AtomicBool::new(false));
    // An unoptimised build of the loop is far slower than libtorch's.
    let is_own_cast = cfg!(optimized) && (cast.from, cast.to) == (Kind::Float, Kind::BFloat16);
    let run = |task: &[Fill<'_>], scratch: &mut Option<Block>| {
        let mut found = false;
        if is_own_cast && task.iter().all(|fill| matches!(fill.from, Source::Memory(_))) {
            for fill in task {
                if let Source::Memory(from) = fill.from {
                    found |= remainders::to_bf16(fill.to, from)?;
                }
            }
        } else {
            run_task(task, cast, scratch)?;
            for fill in task.iter().filter(|_| watched) {
                found |= fill.to.has_infinity(cast.to)?;
            }
        }
        found.then(|| infinite.store(true, Ordering::Relaxed));
        Ok(())
    };
    let total: usize = fills.iter().map(|fill| fill.to.len()).sum();
    if total < 2 * SMALLEST_TASK {
        return run(fills, &mut None).map(|()| infinite.load(Ordering::Relaxed));
    }
    let threads = tch::get_num_threads().max(1) as usize;
    // A small batch is in the caches of the cores that have just used it, and libtorch cuts it so too.
    if use_at_once || fills.len() <= 4 && total <= HUGE_PAGE {
        let mut tasks = vec![Vec::new(); threads];
        for mut fill in fills.iter().copied() {
            let share = fill.to.len().div_ceil(threads).next_multiple_of(HOST_ALIGNMENT);
            tasks.iter_mut().for_each(|task| task.push(fill.take(share, cast)));
        }
        let tasks = tasks.iter().map(Vec::as_slice).collect();
        let run = |task: &[Fill<'_>], scratch: &mut _| {
            task.iter().for_each(|fill| {
                pages::prepare(fill.to.address()..fill.to.address() + fill.to.len(), 0)
            });
            run(task, scratch)
        };
        return threads::for_each(tasks, run).map(|()| infinite.load(Ordering::Relaxed));
    }
    // A task is an aligned stretch of the result, so that only one thread faults on each huge page.
    let share = total / threads;
    let stretch = (share.next_power_of_two() / 2).clamp(SMALLEST_TASK, HUGE_PAGE);
    let mut pieces = Vec::with_capacity(fills.len() + total / stretch + 1);
    for mut fill in fills.iter().copied() {
        while fill.to.len() > 0 {
            pieces.push(fill.take(stretch - fill.to.address() % stretch, cast));
        }
    }
    let stretch_of = |fill: &Fill<'_>| fill.to.address() / stretch;
    pieces.sort_by_key(stretch_of);
    let mut tasks: Vec<_> = pieces.chunk_by(|a, b| stretch_of(a) == stretch_of(b)).collect();
    // Replicas then read each part of their source while it is still in the cache.
    tasks.sort_by_key(|task| match task[0].from {
        Source::Memory(from) => from.address() as u64,
        Source::File { offset, .. } => offset,
    });
    let run = |task: &[Fill<'_>], scratch: &mut _| {
        let last = task[task.len() - 1].to;
        pages::prepare(task[0].to.address()..last.address() + last.len(), total);
        run(task, scratch)
    };
    threads::for_each(tasks, run).map(|()| infinite.load(Ordering::Relaxed))
}

fn run_task(fills: &[Fill<'_>], cast: Cast, scratch: &mut Option<Block>) -> Result<()> {
    if cast.from == cast.to {
        return fills.iter().try_for_each(|fill| fill.from.read(fill.to));
    }
    let alone = fills.len() == 1;
    let mut pending = Vec::new();
    let widest = cast.from.elt_size_in_bytes().max(cast.to.elt_size_in_bytes());
    let capacity = SCRATCH / widest * cast.to.elt_size_in_bytes();
    let mut room = capacity;
    for mut fill in fills.iter().copied() {
        if let (Source::Memory(from), true) = (fill.from, alone || fill.to.len() >= OWN_CAST) {
            fill.to.cast_from(cast.to, from, cast.from)?;
            continue;
        }
        while fill.to.len() > 0 {
            let piece = fill.take(room, cast);
            room -= piece.to.len();
            pending.push(piece);
            if room == 0 {
                cast_together(&mut pending, cast, scratch)?;
                room = capacity;
            }
        }
    }
    cast_together(&mut pending, cast, scratch)
}

/// Gathers the sources of `pending`, casts them in one call, and empties the list.
fn cast_together(
    pending: &mut Vec<Fill<'_>>,
    cast: Cast,
    scratch: &mut Option<Block>,
) -> Result<()> {
    if pending.is_empty() {
        return Ok(());
    }
    let scratch = match scratch {
        Some(scratch) => scratch,
        None => scratch.insert(Block::heap(2 * SCRATCH)?),
    };
    let (gathered, result) = scratch.bytes().split_at(SCRATCH);
    let mut len = 0;
    for fill in pending.iter() {
        fill.from
            .read(gathered.slice(cast.source_len(len)..cast.source_len(len + fill.to.len())))?;
        len += fill.to.len();
    }
    if let [only] = &pending[..] {
        only.to.cast_from(cast.to, gathered, cast.from)?;
    } else {
        result.slice(0..len).cast_from(cast.to, gathered, cast.from)?;
        deal_out(result, pending)?;
    }
    pending.clear();
    Ok(())
}

/// Gives each of `fills` in turn its share of `bytes`.
pub(super) fn deal_out(mut bytes: Bytes<'_>, fills: &[Fill<'_>]) -> Result<()> {
    for fill in fills {
        fill.to.copy_from(bytes)?;
        bytes = bytes.split_at(fill.to.len()).1;
    }
    Ok(())
}
