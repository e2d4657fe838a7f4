//! Loading and moving the next batches while the current one is in use.

use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::{iter::FusedIterator, mem, panic, time::Duration};

use crate::device::{AnyDevice, Device};
use crate::error::{Error, Result};
use crate::moves::ToDevice;
use crate::sys::stream::{self, Stream};
use crate::sys::{autograd, backend, exit, generator};
use crate::transfer::{Copying, Request, transfer};

const DEFAULT_DEPTH: usize = 2;
const MAX_DEPTH: usize = 1024;

/// How long a drop waits for the worker to release the source, which may block until the consumer
/// goes on.
const PATIENCE: Duration = Duration::from_secs(2);

/// Delivers an iterator's items on a device, ahead of their use.
///
/// ```
/// use typetorch::prelude::*;
///
/// let batches = (0..3).map(|_| Tensor::<S2<8, 4>, f32, _>::randn(Cpu));
/// for batch in batches.prefetch_to(CpuN::<1>) {
///     let batch: Tensor<S2<8, 4>, f32, CpuN<1>> = batch?;
/// }
/// # Ok::<(), typetorch::Error>(())
/// ```
///
/// # Errors
/// An error of the source or of a copy arrives in its batch's place, and later batches follow.
pub trait Batches: Iterator + Sized + Send + 'static {
    /// Runs this iterator on a thread of its own, and yields each item's copy on `device`, in order.
    /// On a card, the copies have a stream of their own, and overlap the kernels that you queue.
    #[doc(alias("DataLoader", "pin_memory", "non_blocking"))]
    fn prefetch_to<D>(self, device: D) -> Prefetch<<Self::Item as ToDevice>::On<D>>
    where
        D: Device + 'static,
        Self::Item: ToDevice<On<D>: Send>,
    {
        Prefetch::new(self.map(move |item| copy(&item, device)), device.to_any())
    }

    /// As [`prefetch_to`](Self::prefetch_to), for a source that can fail. Its errors keep their
    /// places among the batches.
    fn try_prefetch_to<D, T, E>(self, device: D) -> Prefetch<T::On<D>, E>
    where
        Self: Iterator<Item = Result<T, E>>,
        D: Device + 'static,
        T: ToDevice<On<D>: Send>,
        E: From<Error> + Send,
    {
        Prefetch::new(self.map(move |item| Ok(copy(&item?, device)?)), device.to_any())
    }
}

impl<I: Iterator + Send + 'static> Batches for I {}

fn copy<T: ToDevice, D: Device>(item: &T, device: D) -> Result<T::On<D>> {
    transfer(item, Request { background: true, ..Request::to(device, Copying::Always) })
}

/// An iterator whose items are made on another thread; see [`Batches`].
///
/// The thread starts at the first `next`, in that caller's gradient mode, and with random generators
/// of its own that are seeded from the CPU's. A panic in the source
/// resumes in the consumer, after the items before it. Dropping the iterator stops the thread once
/// the source has made the item that it is working on.
///
/// libtorch's MPS back end crashes if two threads use it, so for that device there is no thread, and
/// `next` makes each item.
#[must_use = "iterators are lazy"]
pub struct Prefetch<T, E = Error> {
    state: Phase<Result<T, E>>,
    device: AnyDevice,
    depth: usize,
    remaining: (usize, Option<usize>),
}

enum Phase<T> {
    Waiting(Box<dyn Iterator<Item = T> + Send>),
    Running(Worker<T>),
    Finished,
}

struct Worker<T> {
    items: Receiver<T>,
    /// Disconnects when the thread has dropped the source.
    alive: Receiver<()>,
    thread: JoinHandle<()>,
}

impl<T, E> Prefetch<T, E> {
    fn new(source: impl Iterator<Item = Result<T, E>> + Send + 'static, device: AnyDevice) -> Self {
        let remaining = source.size_hint();
        Self { state: Phase::Waiting(Box::new(source)), device, depth: DEFAULT_DEPTH, remaining }
    }

    /// Sets how many batches may exist beyond those already yielded: 2 by default.
    ///
    /// # Panics
    /// If `depth` is not between 1 and 1,024, or iteration has begun.
    #[track_caller]
    pub fn depth(mut self, depth: usize) -> Self {
        assert!(
            (1..=MAX_DEPTH).contains(&depth),
            "the depth must be 1 to {MAX_DEPTH}, not {depth}"
        );
        assert!(matches!(self.state, Phase::Waiting(_)), "set the depth before the first batch");
        self.depth = depth;
        self
    }
}

impl<T: Send + 'static> Worker<T> {
    fn start(
        mut source: Box<dyn Iterator<Item = T> + Send>,
        device: AnyDevice,
        depth: usize,
    ) -> Result<Self> {
        // The worker holds one more while it waits for room.
        let (sender, items) = mpsc::sync_channel(depth - 1);
        let (living, alive) = mpsc::channel();
        let recording = autograd::is_recording();
        // A missing card is each item's error.
        let device = backend::require(device).map_or(AnyDevice::Cpu(0), |()| device);
        let streams = Stream::current_on(&[device])?;
        let (seed, running) = (generator::draw_seed()?, exit::Running::new());
        let work = move || {
            let _until_the_end = (running, living);
            // Sending fails only once the consumer has gone.
            let send_all = move || drop(source.try_for_each(|item| sender.send(item)));
            let send_all =
                || generator::with_own(seed, || autograd::recording(recording, send_all));
            stream::adopting(device, &streams, send_all)
                .flatten()
                .expect("cannot set up the thread");
        };
        match thread::Builder::new().name("typetorch-prefetch".into()).spawn(work) {
            Ok(thread) => Ok(Self { items, alive, thread }),
            Err(error) => Err(Error::io(error).within("cannot start a thread for batches")),
        }
    }
}

impl<T: Send + 'static, E: From<Error> + Send + 'static> Iterator for Prefetch<T, E> {
    type Item = Result<T, E>;

    fn next(&mut self) -> Option<Self::Item> {
        let (lower, upper) = mem::replace(&mut self.remaining, (0, Some(0)));
        let worker = match mem::replace(&mut self.state, Phase::Finished) {
            Phase::Waiting(mut source) if self.device == AnyDevice::Mps => {
                let item = source.next()?;
                self.remaining = source.size_hint();
                self.state = Phase::Waiting(source);
                return Some(item);
            }
            Phase::Waiting(source) => match Worker::start(source, self.device, self.depth) {
                Ok(worker) => worker,
                Err(error) => return Some(Err(error.into())),
            },
            Phase::Running(worker) => worker,
            Phase::Finished => return None,
        };
        let Ok(item) = worker.items.recv() else {
            worker.thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
            return None;
        };
        self.state = Phase::Running(worker);
        self.remaining = (lower.saturating_sub(1), upper.map(|upper| upper.saturating_sub(1)));
        Some(item)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.remaining
    }
}

impl<T: Send + 'static, E: From<Error> + Send + 'static> FusedIterator for Prefetch<T, E> {}

impl<T, E> Drop for Prefetch<T, E> {
    fn drop(&mut self) {
        if let Phase::Running(Worker { items, alive, thread }) =
            mem::replace(&mut self.state, Phase::Finished)
        {
            drop(items);
            if alive.recv_timeout(PATIENCE) == Err(mpsc::RecvTimeoutError::Disconnected) {
                // A panic in a batch that nobody asked for has been printed, and concerns no one.
                let _ = thread.join();
            } else {
                exit::precede_destructors();
            }
        }
    }
}
