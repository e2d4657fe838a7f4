//! Ends a rank's wait for exchanges that cannot finish.
//!
//! A usual step begins with no exchange, so nothing tells it that another rank is in a different call. That
//! rank, once it has waited a while, posts to the store how far the job had come. A thread here reads that,
//! keeps the timeout, and aborts NCCL's queued work, which would otherwise wait for ever.

use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, Result};
use crate::locked::Locked;
use crate::sys::exit;
use crate::sys::group::{Store, Work};
use crate::sys::nccl::Communicators;

/// How long a rank waits before it posts to the store or reads it, and between two times.
pub(super) const PATIENCE: Duration = Duration::from_millis(200);

/// Why the exchanges under way will not finish.
#[derive(Clone)]
pub(super) enum Verdict {
    /// Another rank is waiting for this one at the start of a call.
    Recalled,
    Lost(Error),
}

pub(super) struct Watch {
    pub store: Store,
    key: String,
    rank: usize,
    timeout: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Grows at each point that all ranks pass together.
    passed: u64,
    /// When an exchange of the call under way last started or ended.
    active: Option<Instant>,
    verdict: Option<Verdict>,
    groups: Vec<Weak<Communicators>>,
}

impl Watch {
    pub fn start(store: Store, prefix: &str, rank: usize, timeout: Duration) -> Result<Arc<Self>> {
        let key = format!("{prefix}/waiting");
        let watch = Arc::new(Self { store, key, rank, timeout, state: Mutex::default() });
        let watched = Arc::clone(&watch);
        let keep_looking = move || {
            loop {
                thread::sleep(PATIENCE);
                watched.look();
            }
        };
        let thread = thread::Builder::new().name("typetorch-watch".into());
        thread.spawn(keep_looking).map_err(Error::io).map(|_| watch)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.locked()
    }

    fn look(&self) {
        let state = self.state();
        let waited = state.active.filter(|_| state.verdict.is_none()).map(|since| since.elapsed());
        let Some(waited) = waited.filter(|&waited| waited >= PATIENCE) else { return };
        let (passed, _running) = (state.passed, exit::Running::new());
        let groups = Vec::from_iter(state.groups.iter().filter_map(Weak::upgrade));
        drop(state);
        let failed = groups.iter().try_for_each(|group| group.check());
        let verdict = match failed {
            _ if waited > self.timeout => Verdict::Lost(self.lost(&"no exchange has ended")),
            _ if self.is_posted(passed) => Verdict::Recalled,
            Err(error) => Verdict::Lost(self.lost(&error)),
            Ok(()) => return,
        };
        let mut state = self.state();
        if state.active.is_some() && state.passed == passed {
            state.verdict.get_or_insert(verdict);
            drop(state);
            self.abort();
        }
    }

    fn is_posted(&self, passed: u64) -> bool {
        let is_named = |posted: String| posted.split(' ').any(|point| point == passed.to_string());
        self.store.has(&self.key).unwrap_or(false) && self.store.get(&self.key).is_ok_and(is_named)
    }

    /// Reads the store now, and not only after a wait.
    pub fn look_for_recall(&self) {
        let passed = self.passed();
        if self.is_posted(passed) {
            self.state().verdict.get_or_insert(Verdict::Recalled);
        }
    }

    /// Recalls the ranks that are in exchanges which this one will not join. If it `leaves` a step whose last
    /// exchange it has started, they may be in the next.
    pub fn recall(&self, leaves: bool) {
        let passed = self.passed();
        // Without a store they reach their timeout.
        let _ = self.store.set(&self.key, &format!("{passed} {}", passed + u64::from(leaves)));
    }

    pub fn passed(&self) -> u64 {
        self.state().passed
    }

    /// Notes a point that no rank passes before all have come to it. `count` is above any that was posted.
    pub fn pass(&self, count: u64) {
        self.state().passed = count;
    }

    pub fn keep_watch_on(&self, group: &Arc<Communicators>) {
        self.state().groups.push(Arc::downgrade(group));
    }

    /// Aborts the groups of NCCL, and so frees the streams that wait in them.
    pub fn abort(&self) {
        let groups = std::mem::take(&mut self.state().groups);
        // An abort waits for the card, and so for the other groups' work, which only their own aborts end.
        thread::scope(|scope| {
            groups
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|group| drop(scope.spawn(move || group.abort())));
        });
    }

    pub fn note_activity(&self) {
        self.state().active = Some(Instant::now());
    }

    /// Stops watching, since no exchange is under way. Returns the verdict that there was.
    pub fn rest(&self) -> Option<Verdict> {
        let mut state = self.state();
        state.active = None;
        state.verdict.take()
    }

    /// Fails if there is a verdict.
    pub fn check(&self) -> Result<()> {
        match self.state().verdict {
            None => Ok(()),
            Some(_) => Err(Error::new(ErrorKind::Replica, "the ranks' exchange was ended")),
        }
    }

    /// Waits for `work` to end, or for a verdict.
    pub fn wait(&self, work: &Work) -> Result<()> {
        let lose = |error: &Error| self.state().verdict = Some(Verdict::Lost(self.lost(error)));
        while !work.wait(PATIENCE / 4).inspect_err(lose)? {
            self.check()?;
        }
        self.note_activity();
        Ok(())
    }

    /// The error for an exchange that has failed with `cause`.
    pub fn lost(&self, cause: &dyn std::fmt::Display) -> Error {
        let (rank, timeout) = (self.rank, self.timeout);
        let message = format!(
            "rank {rank} lost another rank, which died or was silent for {timeout:?}: {cause}"
        );
        Error::new(ErrorKind::Replica, message)
    }
}
