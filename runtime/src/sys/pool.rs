//! The host memory of large results, which is kept for reuse once they are dropped.
//!
//! New memory takes several times longer to fill than memory that has been used. What is kept is offered to the
//! system, which takes it whenever it needs it. It is given back for good when it has gone unused for a while, as
//! much of it as is newly mapped, and all of it before an allocation fails.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use super::pages::{self, HUGE_PAGE, whole};
use super::ranges::Ranges;

use crate::locked::Locked;

/// A drop offers what has gathered once that is this much.
const UNOFFERED: usize = 32 << 20;

/// What has lain for one of these is offered by the keeper, and what has lain for `TICKS` is given back.
const TICK: Duration = Duration::from_millis(50);
const TICKS: usize = 200;

/// The least address space that is mapped at a time.
const LEAST: usize = 8 << 20;

struct Pool {
    free: Ranges,
    /// The part of that whose pages the system cannot take.
    unoffered: Ranges,
    /// What has come back and is in neither yet, and the bytes that have since the last offer.
    returned: Vec<Range<usize>>,
    gathered: usize,
    /// Memory is being reused as soon as it is dropped, so offers are left to the keeper.
    in_a_loop: bool,
    /// The least that `free` and `unoffered` have had since the keeper last dealt with each.
    idle: [usize; 2],
    is_kept: bool,
    is_used: bool,
}

fn pool() -> MutexGuard<'static, Pool> {
    static POOL: Mutex<Pool> = Mutex::new(Pool {
        free: Ranges::new(),
        unoffered: Ranges::new(),
        returned: Vec::new(),
        gathered: 0,
        in_a_loop: false,
        idle: [0; 2],
        is_kept: false,
        is_used: false,
    });
    POOL.locked()
}

/// Gives `found` the address for each of `sizes`, which are `total` in all. Returns false at the first for
/// which there is no memory. `found` must not drop any of the pool's memory.
pub(super) fn take(
    sizes: impl Iterator<Item = usize>,
    mut total: usize,
    mut found: impl FnMut(usize),
) -> bool {
    let mut pool = pool();
    pool.in_a_loop |= pool.gathered > 0 && pool.is_kept;
    pool.sort_in();
    // What has been handed out of the present run, and the end of that.
    let (mut used, mut end) = (0..0, 0);
    let all = sizes.into_iter().all(|len| {
        if len > end - used.end {
            pool.hand_out(std::mem::take(&mut used));
            let Some(run) = pool.run_for(len, total) else { return false };
            (used, end) = (run.start..run.start, run.end);
        }
        found(used.end);
        (used.end, total) = (used.end + len, total - len);
        true
    });
    pool.hand_out(used);
    all
}

/// # Safety
/// `range` must come from [`take`], and nothing may use it again.
pub(super) unsafe fn give_back(range: Range<usize>) {
    let mut pool = pool();
    pool.gathered += range.len();
    match pool.returned.last_mut() {
        Some(last) if last.end == range.start => last.end = range.end,
        _ => pool.returned.push(range),
    }
    // A limit may be set at any time.
    let is_limited = (!pool.is_kept || pool.gathered >= UNOFFERED) && !may_keep();
    if !pool.is_kept && !is_limited {
        let keeper =
            std::thread::Builder::new().name("typetorch-pool".into()).stack_size(256 << 10);
        pool.is_kept = keeper.spawn(keep).is_ok();
    }
    if is_limited || !pool.is_kept {
        pool.release(usize::MAX);
    } else if pool.gathered >= UNOFFERED {
        pool.gathered = 1;
        if !pool.in_a_loop {
            pool.sort_in();
            // An offer of a part of a huge page splits it, and the rest of that is likely to come next.
            pool.offer(usize::MAX, HUGE_PAGE);
        }
    }
}

/// Gives the system back all the memory that no tensor has.
pub(crate) fn release_all() {
    pool().release(usize::MAX);
}

/// Whether memory that the system may take is as good as free. It is not where address space has a limit.
fn may_keep() -> bool {
    static IS_STRICT: OnceLock<bool> = OnceLock::new();
    let is_strict =
        || std::fs::read("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| mode.starts_with(b"2"));
    let is_unlimited = |resource| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: it only writes the limit.
        unsafe {
            libc::getrlimit(resource, &raw mut limit) == 0 && limit.rlim_cur == libc::RLIM_INFINITY
        }
    };
    !IS_STRICT.get_or_init(is_strict)
        && is_unlimited(libc::RLIMIT_AS)
        && is_unlimited(libc::RLIMIT_DATA)
}

/// The keeper's thread, which ends once the pool has had a rest and is empty.
fn keep() {
    for tick in 1.. {
        std::thread::sleep(TICK);
        let mut pool = pool();
        pool.sort_in();
        let [free, unoffered] = pool.idle;
        if unoffered > 0 {
            pool.offer(unoffered, pages::page_size());
        }
        pool.in_a_loop &= unoffered < UNOFFERED;
        pool.gathered *= usize::from(pool.unoffered.total > 0);
        pool.idle[1] = pool.unoffered.total;
        if tick % TICKS == 0 {
            pool.is_kept = std::mem::take(&mut pool.is_used);
            let surplus = if pool.is_kept { free } else { usize::MAX };
            pool.release(surplus);
            pool.idle[0] = pool.free.total;
        }
        if !pool.is_kept {
            return;
        }
    }
}

impl Pool {
    fn sort_in(&mut self) {
        while let Some(range) = self.returned.pop() {
            pages::set_touched(range.clone());
            self.free.insert(range.clone());
            self.unoffered.insert(range);
        }
    }

    /// A free run for a result of `len` bytes, and as far as can be for the `total` that is still wanted.
    fn run_for(&mut self, len: usize, total: usize) -> Option<Range<usize>> {
        let longest = || self.free.longest_first().next().filter(|run| run.len() >= len);
        if let Some(run) = self.free.shortest(total).or_else(longest) {
            return Some(run);
        }
        self.release(total);
        let roomy = may_keep().then(|| pages::map(total.max(LEAST))).flatten();
        let run = roomy.or_else(|| {
            self.release(usize::MAX);
            pages::map(total)
        })?;
        self.free.insert(run.clone());
        Some(run)
    }

    fn hand_out(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.free.remove(range.clone());
            self.unoffered.remove(range);
            self.lower_idle();
            self.is_used = true;
        }
    }

    /// No more can have lain idle than is there now.
    fn lower_idle(&mut self) {
        self.idle = [self.idle[0].min(self.free.total), self.idle[1].min(self.unoffered.total)];
    }

    /// Offers about `bytes`, in whole pages of a `size`.
    fn offer(&mut self, bytes: usize, size: usize) {
        for run in ends_of(&self.unoffered, bytes) {
            let around = self.free.around(run.start).expect("it is free");
            let widened = around.start.max(run.start / size * size)
                ..around.end.min(run.end.next_multiple_of(size));
            let pages = whole(&widened, size);
            // SAFETY: the pages are free.
            unsafe { pages::offer(&pages) };
            self.unoffered.remove(if size == HUGE_PAGE { pages } else { widened });
        }
    }

    /// Gives back about `bytes`.
    fn release(&mut self, bytes: usize) {
        self.sort_in();
        for run in ends_of(&self.free, bytes) {
            let pages = whole(&run, pages::page_size());
            // SAFETY: the pages are free. Each hole costs the process one of its limited number of mappings,
            // so a small one is only emptied.
            unsafe {
                match pages.len() >= HUGE_PAGE && pages::unmap(&pages) {
                    true => self.free.remove(pages),
                    false => pages::empty(&pages),
                }
            }
            self.unoffered.remove(run);
        }
        self.lower_idle();
    }
}

/// The ends of the longest of `ranges`, up to `bytes` in all. Results are put at their starts.
fn ends_of(ranges: &Ranges, mut bytes: usize) -> Vec<Range<usize>> {
    let end = |run: Range<usize>| {
        let len = run.len().min(bytes);
        bytes -= len;
        (len > 0).then(|| run.end - len..run.end)
    };
    ranges.longest_first().map_while(end).collect()
}
