//! A card's streams: copies that do not block, waiting for them, and what is current.
//!
//! Each thread has a current card, and on each card a current stream, where libtorch queues its work.

use std::{collections::BTreeSet, sync::OnceLock};
use std::{ffi::c_void, marker::PhantomData, mem::DropGuard, ptr};

use torch_sys::C_tensor;

use super::{RawDevice, Status, check};
use crate::device::AnyDevice;
use crate::error::Result;

unsafe extern "C" {
    fn tt_queue_copies(
        to: *const *const C_tensor,
        from: *const *const C_tensor,
        count: usize,
    ) -> Status;
    safe fn tt_stream(device: RawDevice, pooled: bool, out: &mut Stream) -> Status;
    safe fn tt_stream_exchange(stream: &mut Stream) -> Status;
    safe fn tt_stream_native(stream: &Stream, out: &mut *mut c_void) -> Status;
    fn tt_record_stream(tensor: *const C_tensor, stream: &Stream) -> Status;
    safe fn tt_current_card(index: &mut i8) -> Status;
    safe fn tt_set_current_card(device: RawDevice) -> Status;
    safe fn tt_event_record(stream: &Stream, out: &mut *mut c_void) -> Status;
    fn tt_event_block(event: *const c_void, stream: &Stream) -> Status;
    fn tt_event_query(event: *const c_void, passed: &mut bool) -> Status;
    fn tt_event_wait(event: *const c_void) -> Status;
    fn tt_event_free(event: *mut c_void) -> Status;
}

/// Queues a copy into the first tensor of each pair from the second, on the current streams.
pub(crate) fn queue_copies(pairs: &[(tch::Tensor, tch::Tensor)]) -> Result<()> {
    let (to, from): (Vec<_>, Vec<_>) =
        pairs.iter().map(|(to, from)| (to.as_ptr(), from.as_ptr())).unzip();
    // SAFETY: both lists hold that many pointers to live tensors.
    check(unsafe { tt_queue_copies(to.as_ptr(), from.as_ptr(), pairs.len()) })
}

/// One of a card's queues of work.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Stream {
    id: i64,
    device: RawDevice,
}
assert_layout!(Stream: 16, device: 8);

type ForEachCard = [OnceLock<Stream>; AnyDevice::MAX_INDEX + 1];

impl Stream {
    fn get(card: usize, pooled: bool) -> Result<Self> {
        let mut stream = Self { id: 0, device: RawDevice::new(AnyDevice::Cuda(card))? };
        check(tt_stream(stream.device, pooled, &mut stream))?;
        Ok(stream)
    }

    /// The calling thread's current stream on `card`.
    pub fn current(card: usize) -> Result<Self> {
        Self::get(card, false)
    }

    /// The calling thread's current stream on each of `devices` that is a card, once for each.
    pub fn current_on(devices: &[AnyDevice]) -> Result<Vec<Self>> {
        let cards: BTreeSet<_> = devices.iter().filter_map(|device| device.card()).collect();
        cards.into_iter().map(Self::current).collect()
    }

    /// The stream for copies to `card` that overlap its other work. There is one for the process,
    /// because libtorch caches freed memory for each stream apart.
    pub fn for_copies(card: usize) -> Result<Self> {
        static STREAMS: ForEachCard = [const { OnceLock::new() }; _];
        Self::kept_in(&STREAMS, card)
    }

    /// The same for exchanges between cards. Those of different groups must not overtake each other.
    pub fn for_exchanges(card: usize) -> Result<Self> {
        static STREAMS: ForEachCard = [const { OnceLock::new() }; _];
        Self::kept_in(&STREAMS, card)
    }

    fn kept_in(streams: &ForEachCard, card: usize) -> Result<Self> {
        match streams.get(card).and_then(OnceLock::get) {
            Some(&stream) => Ok(stream),
            None => Self::get(card, true).map(|stream| *streams[card].get_or_init(|| stream)),
        }
    }

    pub fn card(self) -> usize {
        self.device.index as usize
    }

    /// Its `cudaStream_t`.
    pub(super) fn native(self) -> Result<*mut c_void> {
        let mut handle = ptr::null_mut();
        check(tt_stream_native(&self, &mut handle)).map(|()| handle)
    }

    /// Holds back the work that is queued from now on, until `event` has passed. The host goes on.
    pub fn follow(self, event: &Event) -> Result<()> {
        // SAFETY: the pointer is to the event that `event` owns.
        check(unsafe { tt_event_block(event.0, &self) })
    }

    /// Makes this the calling thread's current stream on its card, until the result is dropped.
    pub fn enter(mut self) -> Result<StreamGuard> {
        check(tt_stream_exchange(&mut self))?;
        Ok(StreamGuard { before: self, thread: PhantomData })
    }

    /// Keeps the memory of `tensor`, once it is freed, from reuse until this stream is done with it.
    pub fn will_use(self, tensor: &tch::Tensor) -> Result<()> {
        // SAFETY: the pointer is to a live tensor.
        check(unsafe { tt_record_stream(tensor.as_ptr(), &self) })
    }

    /// The point after everything queued so far.
    pub fn mark(self) -> Result<Event> {
        let mut event = ptr::null_mut();
        check(tt_event_record(&self, &mut event))?;
        Ok(Event(event))
    }
}

/// Restores the stream that was current.
pub(crate) struct StreamGuard {
    before: Stream,
    thread: PhantomData<*const ()>,
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        // A stream that was current can be again.
        let _ = check(tt_stream_exchange(&mut self.before));
    }
}

/// A point in a stream.
pub(crate) struct Event(*mut c_void);

// SAFETY: any thread may wait for an event or free it.
unsafe impl Send for Event {}

impl Event {
    /// Whether the stream has passed the point.
    pub fn has_passed(&self) -> Result<bool> {
        let mut passed = false;
        // SAFETY: the pointer is to the event that `self` owns.
        check(unsafe { tt_event_query(self.0, &mut passed) }).map(|()| passed)
    }

    /// Blocks until the stream has passed the point.
    pub fn wait(self) -> Result<()> {
        // SAFETY: the pointer is to the event that `self` owns.
        check(unsafe { tt_event_wait(self.0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is owned, and freed only here.
        let _ = check(unsafe { tt_event_free(self.0) });
    }
}

/// Blocks until the current stream on `device` has done its work. Only a card has any in flight.
pub(crate) fn finish(device: AnyDevice) -> Result<()> {
    device.card().map_or(Ok(()), |card| Stream::current(card)?.mark()?.wait())
}

/// The calling thread's current card. CUDA must be usable.
pub(crate) fn current_card() -> Result<usize> {
    let mut index = 0;
    check(tt_current_card(&mut index))?;
    Ok(index as usize)
}

/// Sets that. The card must be present.
pub(crate) fn set_current_card(card: usize) -> Result<()> {
    check(tt_set_current_card(RawDevice::new(AnyDevice::Cuda(card))?))
}

/// Runs `body` with `device` as the current card, if it is one, and with another thread's `streams`
/// as the current ones. What it queues is then in order with that thread's work, with no wait.
pub(crate) fn adopting<T>(
    device: AnyDevice,
    streams: &[Stream],
    body: impl FnOnce() -> T,
) -> Result<T> {
    let _streams = streams.iter().map(|stream| stream.enter()).collect::<Result<Vec<_>>>()?;
    let before = device.card().map(|_| current_card()).transpose()?;
    let _card = before.map(|card| DropGuard::new(card, |card| drop(set_current_card(card))));
    device.card().map_or(Ok(()), set_current_card)?;
    Ok(body())
}
