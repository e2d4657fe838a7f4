//! Puts off drawing a constructor's random tensors until something needs their values.
//!
//! Inside [`defer`], a random CPU tensor gets its memory, and the step that would fill it goes in a
//! log. Before anything reads or writes one of those tensors, or draws another random number, the
//! whole log is carried out in order. So the constructor sees the values that it would see anyway,
//! and the steps that are still left at its end can be dropped if a load overwrites their results.
//!
//! libtorch reports the operations of the constructor's thread. Code that reaches elements in
//! another way, through a pointer or from another thread, calls [`before_use`] first.

mod arena;
mod log;
mod skip;

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashSet;
use tch::{Kind, TchError};

pub(crate) use self::log::Distribution;
use self::log::Log;
use crate::dtype::Number;
use crate::error::Result;
use crate::locked::Locked;
use crate::sys::inspect::{Id, inspect};
use crate::sys::number;
use crate::sys::observer::{Observer, Observing, Operation};

type SharedLog = Arc<Mutex<Log>>;

/// The logs of all the constructors that are running, on any thread.
static LOGS: Mutex<Vec<SharedLog>> = Mutex::new(Vec::new());

/// The length of [`LOGS`], which every operation reads.
static RUNNING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The log of the constructor that this thread is in.
    static CURRENT: Cell<Option<SharedLog>> = const { Cell::new(None) };
}

/// Restores [`CURRENT`] when it is dropped.
struct Restore(Option<SharedLog>);

impl Drop for Restore {
    fn drop(&mut self) {
        let _ = CURRENT.try_with(|current| current.set(self.0.take()));
    }
}

/// Takes this thread's log away for a while, so that a log's own operations do not come back to it.
fn suspend() -> Restore {
    Restore(CURRENT.try_with(Cell::take).ok().flatten())
}

/// Calls `body` with this thread's log, if it has one.
fn with_current<R>(body: impl FnOnce(&mut Log) -> Option<R>) -> Option<R> {
    if RUNNING.load(Ordering::Relaxed) == 0 {
        return None;
    }
    body(&mut suspend().0.as_ref()?.locked())
}

/// Samples of `distribution`, which inside [`defer`] may be yet to be drawn.
pub(crate) fn random(
    distribution: Distribution,
    sizes: &[i64],
    (kind, device): (Kind, tch::Device),
) -> Result<tch::Tensor, TchError> {
    // A card draws random numbers about as fast as it writes zeros.
    if device == tch::Device::Cpu
        && !crate::outline::is_outlining()
        && let Some(tensor) = with_current(|log| log.draw(distribution, sizes, kind))
    {
        return Ok(tensor);
    }
    distribution.fill(&mut tch::Tensor::f_empty(sizes, (kind, device))?)
}

/// The result of `tensor` and `number` under the operator `symbol`, if both can be put off.
#[inline]
pub(crate) fn arithmetic(
    symbol: &str,
    tensor: &tch::Tensor,
    number: Number,
) -> Option<tch::Tensor> {
    with_current(|log| {
        let operator = match symbol {
            "+" => number::add,
            "-" => number::sub,
            "*" => number::mul,
            "/" => number::div,
            _ => return None,
        };
        log.compute(operator, tensor, number)
    })
}

/// Gives `tensor` its values, if they have been put off.
#[inline]
pub(crate) fn before_use(tensor: &tch::Tensor) {
    if RUNNING.load(Ordering::Relaxed) != 0 {
        fill(tensor, true);
    }
}

/// As [`before_use`], for a use by libtorch's operations, which a constructor's thread observes.
#[inline]
pub(crate) fn before_operation(tensor: &tch::Tensor) {
    if RUNNING.load(Ordering::Relaxed) != 0 {
        fill(tensor, false);
    }
}

#[cold]
fn fill(tensor: &tch::Tensor, also_own: bool) {
    let Ok(meta) = inspect(tensor) else { return };
    let (own, logs) = (suspend(), LOGS.locked().clone());
    let is_own = |log| own.0.as_ref().is_some_and(|own| Arc::ptr_eq(own, log));
    for log in logs.iter().filter(|log| also_own || !is_own(log)) {
        log.locked().run_if_any_of(&[meta.storage]);
    }
}

/// Draws all that this thread has put off, so that the generator is where it would be anyway.
pub(crate) fn catch_up() {
    with_current(|log| {
        log.run();
        Some(())
    });
}

struct OnDemand;

impl Observer for OnDemand {
    fn before(operation: &Operation<'_>) {
        if operation.random {
            catch_up();
        } else if !operation.name.ends_with(b"_like") {
            // `zeros_like` and its kin read only a tensor's shape.
            with_current(|log| {
                log.run_if_any_of(operation.storages);
                Some(())
            });
        }
    }
}

/// What a constructor has put off. Dropping it fills those of the tensors that are still in use.
pub(crate) struct Deferred(SharedLog);

/// Runs `construct`, and puts off the draws that nothing in it needs.
pub(crate) fn defer<R>(construct: impl FnOnce() -> R) -> (Deferred, R) {
    // The draws of a constructor that this call is in come first.
    catch_up();
    let deferred = Deferred(SharedLog::default());
    LOGS.locked().push(Arc::clone(&deferred.0));
    RUNNING.fetch_add(1, Ordering::Relaxed);
    let constructed = {
        let _outer = Restore(CURRENT.replace(Some(Arc::clone(&deferred.0))));
        let _observing = Observing::by::<OnDemand>();
        construct()
    };
    (deferred, constructed)
}

impl Deferred {
    /// Calls `overwrite`, which writes all of each of `storages`. Any other tensor that is still in
    /// use gets its values before that.
    pub fn finish(
        &self,
        storages: &FxHashSet<Id>,
        overwrite: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut log = self.withdraw(storages);
        log.take_failure()?;
        let written = overwrite();
        if written.is_err() {
            // A tensor that outlives the failed model must not be left unfilled.
            *self.0.locked() = log;
        }
        written
    }

    /// Takes the log, having filled the tensors that are in use, but for the `spared` ones.
    fn withdraw(&self, spared: &FxHashSet<Id>) -> Log {
        let _suspended = suspend();
        let mut log = self.0.locked();
        log.run_needed(spared);
        std::mem::take(&mut log)
    }
}

impl Drop for Deferred {
    fn drop(&mut self) {
        drop(self.withdraw(&FxHashSet::default()));
        LOGS.locked().retain(|log| !Arc::ptr_eq(log, &self.0));
        RUNNING.fetch_sub(1, Ordering::Relaxed);
    }
}
