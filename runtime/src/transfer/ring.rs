//! The copies that one transfer has in flight, and the pinned buffers that they use in turn.

use std::cell::RefCell;
use std::mem::DropGuard;

use crate::error::Result;
use crate::sys::stream::{Event, Stream};
use crate::sys::tensors;

/// How many buffers there are: the host packs or unpacks one while cards copy the others.
pub(super) const BUFFERS: usize = 3;

#[derive(Default)]
pub(super) struct Ring {
    buffers: [Option<tch::Tensor>; BUFFERS],
    /// For each buffer, the points after the copies that use it.
    in_use_until: [Vec<Event>; BUFFERS],
    /// How many turns have been handed out.
    turns: usize,
    streams: Vec<Stream>,
    /// The transfer takes no scratch memory on a card.
    pub lean: bool,
}

thread_local! {
    /// Set while transfers need not wait.
    static LEFT_RUNNING: RefCell<Option<Vec<Ring>>> = const { RefCell::new(None) };
}

/// The pinned buffers of transfers that cards may still be reading.
#[derive(Default)]
pub(crate) struct InFlight(Vec<Ring>);

impl InFlight {
    /// Runs `transfers` with no wait at their end, so their results are for the current streams alone. It
    /// takes the place of the earlier ones.
    pub fn add<T>(&mut self, transfers: impl FnOnce() -> T) -> T {
        *self = Self::default();
        let _collect = DropGuard::new(LEFT_RUNNING.replace(Some(Vec::new())), |before| {
            self.0 = LEFT_RUNNING.replace(before).unwrap_or_default();
        });
        transfers()
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let events =
            self.0.iter_mut().flat_map(|ring| &mut ring.in_use_until).flat_map(std::mem::take);
        // After a failure a card reads nothing more.
        events.filter(|event| event.has_passed() == Ok(false)).for_each(|event| drop(event.wait()));
    }
}

/// The use of one buffer.
#[derive(Clone, Copy)]
pub(super) struct Turn(usize);

impl Ring {
    /// Runs `transfer`, and then waits for every stream that it used, even if it failed.
    pub fn run<T>(transfer: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut ring = Self::default();
        let outcome = transfer(&mut ring);
        if outcome.is_ok() && !Self::waits() {
            LEFT_RUNNING.with_borrow_mut(|rings| rings.get_or_insert_default().push(ring));
            return outcome;
        }
        let waits = ring.streams.iter().map(|stream| stream.mark()?.wait());
        let finished = waits.fold(Ok(()), Result::and);
        outcome.and_then(|value| finished.map(|()| value))
    }

    /// Whether a transfer ends with its waits.
    pub fn waits() -> bool {
        LEFT_RUNNING.with_borrow(Option::is_none)
    }

    /// Notes that work is about to be queued on the current stream of `card`.
    pub fn will_queue(&mut self, card: usize) -> Result<Stream> {
        let stream = Stream::current(card)?;
        if !self.streams.contains(&stream) {
            self.streams.push(stream);
        }
        Ok(stream)
    }

    /// The next buffer, once it is free, with room for `len` bytes.
    pub fn next(&mut self, len: usize) -> Result<Turn> {
        let turn = Turn(self.turns % BUFFERS);
        self.turns += 1;
        self.wait(turn)?;
        let buffer = &mut self.buffers[turn.0];
        if buffer.as_ref().is_none_or(|buffer| buffer.numel() < len) {
            *buffer = Some(tensors::pinned(len)?);
        }
        Ok(turn)
    }

    /// The buffer, as a vector of bytes.
    pub fn buffer(&self, turn: Turn) -> &tch::Tensor {
        self.buffers[turn.0].as_ref().expect("a turn has its buffer")
    }

    /// Has `queue` queue copies on `card` that use the buffer.
    pub fn queue(
        &mut self,
        turn: Turn,
        card: usize,
        queue: impl FnOnce(&tch::Tensor) -> Result<()>,
    ) -> Result<()> {
        let stream = self.will_queue(card)?;
        queue(self.buffer(turn))?;
        self.in_use_until[turn.0].push(stream.mark()?);
        Ok(())
    }

    /// Blocks until the copies that use the buffer are done.
    pub fn wait(&mut self, turn: Turn) -> Result<()> {
        self.in_use_until[turn.0].drain(..).try_for_each(|event| event.wait())
    }
}
