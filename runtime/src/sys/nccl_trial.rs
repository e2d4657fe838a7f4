//! Forms a group of NCCL, and tries it out.
//!
//! Either may never end: when another member has failed, or the cards' links are broken. So both are done by a
//! thread that can be left behind.

use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use tch::{Kind, Tensor};

use super::nccl::{self, Communicators, UniqueId, failure};
use super::{Exchange, exit, number};
use crate::error::{Error, ErrorKind, Result};
use crate::locked::Locked;

/// How long the cards of one process may take.
const LONGEST: Duration = Duration::from_secs(120);

/// NCCL connects the members for each kind and size of exchange at its first use, and blocks meanwhile. So the
/// trial has several.
const ELEMENTS: i64 = 1 << 17;

/// Fails unless `sum` is that of the numbers from 1 to `size`, of which each member has added its own.
pub(crate) fn expect_trial_sum(sum: &Tensor, size: usize) -> Result<()> {
    let (found, expected) = (sum.f_double_value(&[])?, (size * (size + 1) / 2) as f64);
    let message = format!("a trial sum over a new group gave {found}, and not {expected}");
    if found == expected { Ok(()) } else { Err(Error::new(ErrorKind::Replica, message)) }
}

/// When it is dropped, it aborts a trial that is still under way.
pub(crate) struct Forming {
    outcome: mpsc::Receiver<Result<Arc<Communicators>>>,
    trial: Arc<Mutex<Trial>>,
    start: Instant,
    longest: Duration,
}

#[derive(Default)]
struct Trial {
    group: Option<Arc<Communicators>>,
    is_abandoned: bool,
}

impl Forming {
    /// Has `cards` join a group of `size`, as the members from `first` on, within the `longest` time.
    pub fn start(
        id: UniqueId,
        cards: &[usize],
        first: usize,
        size: usize,
        longest: Duration,
    ) -> Self {
        let (cards, trial) = (cards.to_vec(), Arc::<Mutex<Trial>>::default());
        let ((sender, outcome), own, running) =
            (mpsc::channel(), Arc::clone(&trial), exit::Running::new());
        let form = move || drop((sender.send(form(id, &cards, first, size, &own)), running));
        // With no thread, the outcome is that of one which is gone.
        let _ = std::thread::Builder::new().spawn(form);
        Self { outcome, trial, start: Instant::now(), longest }
    }

    /// The group or its failure, if that is known within `time`.
    pub fn outcome(&self, time: Duration) -> Option<Result<Arc<Communicators>>> {
        match self.outcome.recv_timeout(time) {
            Ok(outcome) => Some(outcome),
            Err(mpsc::RecvTimeoutError::Timeout) if self.start.elapsed() < self.longest => None,
            Err(_) => Some(Err(failure("its group did not form in time"))),
        }
    }

    /// A group of `cards`, all in this process.
    pub fn among(cards: &[usize]) -> Result<Arc<Communicators>> {
        let forming = Self::start(nccl::unique_id()?, cards, 0, cards.len(), LONGEST);
        forming.outcome(LONGEST).expect("the time is up")
    }
}

impl Drop for Forming {
    fn drop(&mut self) {
        let mut trial = self.trial.locked();
        trial.is_abandoned = true;
        trial.group.take().inspect(|group| group.abort());
    }
}

fn form(
    id: UniqueId,
    cards: &[usize],
    first: usize,
    size: usize,
    trial: &Mutex<Trial>,
) -> Result<Arc<Communicators>> {
    let terms = |elements| {
        let term = |(&card, member): (&usize, i64)| {
            number::full(&[elements], (member + 1).into(), (Kind::Double, tch::Device::Cuda(card)))
        };
        cards.iter().zip(first as i64..).map(term).collect::<Result<Vec<_>>>()
    };
    let all = [terms(1)?, terms(ELEMENTS)?, terms(ELEMENTS / 4)?];
    let group = Arc::new(Communicators::join(id, cards, first, size)?);
    let lock = || trial.locked();
    match &mut *lock() {
        Trial { is_abandoned: true, .. } => return Err(failure("its group was abandoned")),
        trial => trial.group = Some(Arc::clone(&group)),
    }
    group.start(&all[0], Exchange::Sum)?;
    group.start(&all[1], Exchange::Sum)?;
    group.start(&all[2], Exchange::SumTo(0))?;
    group.start(&all[2], Exchange::From(0))?;
    all.iter().flatten().try_for_each(|sum| expect_trial_sum(&sum.f_get(-1)?, size))?;
    lock().group = None;
    Ok(group)
}
