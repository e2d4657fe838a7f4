//! libtorch's thread pool. A second pool would fight its spinning workers for the cores.

use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, PoisonError};

use super::{Status, check};
use crate::error::Result;
use crate::locked::Locked;

unsafe extern "C" {
    safe fn tt_dismiss_threads();
    fn tt_on_threads(
        threads: i64,
        work: unsafe extern "C" fn(*const c_void, usize),
        context: *const c_void,
    ) -> Status;
}

type Work<'a> = &'a (dyn Fn(usize) + Sync);

unsafe extern "C" fn call(context: *const c_void, thread: usize) {
    // SAFETY: `for_each` passes a `Work` that outlives the bridge call.
    unsafe { (*context.cast::<Work<'_>>())(thread) }
}

/// Runs `work` on each task, on as many threads as libtorch is set to use, until one fails.
/// Each thread has a `State` of its own. It starts with the task of its own number, so that work which is cut
/// alike twice finds its memory in the same core's cache.
pub(crate) fn for_each<Task: Send, State: Default>(
    tasks: Vec<Task>,
    work: impl Fn(Task, &mut State) -> Result<()> + Sync,
) -> Result<()> {
    let threads = tasks.len() as i64;
    // The tasks, the position before which all are taken, and the outcome.
    let queue = Mutex::new((Vec::from_iter(tasks.into_iter().map(Some)), 0, Ok(Ok(()))));
    let lock = || queue.locked();
    let next = || {
        let (tasks, taken, _) = &mut *lock();
        tasks.iter_mut().skip(*taken).inspect(|_| *taken += 1).find_map(Option::take)
    };
    let drain: Work<'_> = &|thread| {
        // A panic must not unwind through C++, so it is carried back to the caller.
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            let (mut state, own) =
                (State::default(), lock().0.get_mut(thread).and_then(Option::take));
            own.into_iter()
                .chain(std::iter::from_fn(next))
                .try_for_each(|task| work(task, &mut state))
        }));
        if !matches!(outcome, Ok(Ok(()))) {
            *lock() = (Vec::new(), 0, outcome);
        }
    };
    // SAFETY: `drain` is `Sync`, does not unwind, and lives until every thread has returned.
    check(unsafe { tt_on_threads(threads, call, (&raw const drain).cast()) })?;
    let (.., outcome) = queue.into_inner().unwrap_or_else(PoisonError::into_inner);
    outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
}

/// Ends the calling thread's OpenMP workers, which start again when it next needs them. After any
/// parallel operation they spin for milliseconds, on cores that other threads are about to want.
pub(crate) fn dismiss() {
    tt_dismiss_threads();
}

/// Sets how many threads libtorch uses for the calling thread's work, and for threads yet to start.
pub(crate) fn set_own_count(count: i32) {
    // libtorch resets a thread's count when that first uses it.
    tch::get_num_threads();
    tch::set_num_threads(count);
}

#[cfg(test)]
mod tests {
    use std::sync::Condvar;
    use std::time::Duration;

    use super::*;

    #[test]
    fn tasks_run_side_by_side() {
        set_own_count(2);
        let (begun, changed) = (Mutex::new(0), Condvar::new());
        let meet = |(), (): &mut ()| {
            let mut count = begun.lock().unwrap();
            *count += 1;
            changed.notify_all();
            let waited = changed.wait_timeout_while(count, Duration::from_secs(60), |n| *n < 2);
            assert!(!waited.unwrap().1.timed_out(), "the other task has not begun");
            Ok(())
        };
        for_each(vec![(), ()], meet).unwrap();
    }
}
