//! An exchange that goes on while the caller does other work.

use std::sync::{Arc, Mutex};

use tch::Tensor;

use super::watch::Watch;
use crate::error::Result;
use crate::locked::Locked;
use crate::sys::group::Work;
use crate::sys::stream::{Event, Stream};

#[derive(Default)]
#[must_use]
pub(super) struct Transit {
    /// What it reads and writes.
    tensors: Vec<Tensor>,
    /// On cards: the caller's streams, each with the point that it must follow.
    ends: Vec<(Stream, Event)>,
    /// On the host.
    work: Option<(Work, Arc<Watch>)>,
    /// The tensor that gets the result, if that arrives on another device.
    target: Option<Tensor>,
}

impl Transit {
    /// Has `queue` queue work on `tensors` beside that of their cards, and after what those have so far.
    pub fn on_cards(
        tensors: Vec<Tensor>,
        queue: impl FnOnce(&[Tensor]) -> Result<()>,
    ) -> Result<Self> {
        // NCCL launches on one card after another. A copy between two of them that came in between would
        // wait for the first, which waits for the second, which waits for the copy.
        static ONE_ORDER: Mutex<()> = Mutex::new(());
        let _turn = ONE_ORDER.locked();
        let devices = tensors.iter().map(|tensor| tensor.device().try_into());
        let mut streams = Vec::new();
        for own in Stream::current_on(&devices.collect::<Result<Vec<_>>>()?)? {
            let beside = Stream::for_exchanges(own.card())?;
            beside.follow(&own.mark()?)?;
            streams.push((own, beside, beside.enter()?));
        }
        let (queued, mut transit) = (queue(&tensors), Self::default());
        transit.tensors = tensors;
        for (own, beside, _) in &streams {
            transit.ends.push((*own, beside.mark()?));
        }
        queued.map(|()| transit)
    }

    /// For Gloo's `work` on `tensor`.
    pub fn on_host(tensor: Tensor, work: Work, watch: Arc<Watch>) -> Self {
        Self { tensors: vec![tensor], ends: Vec::new(), work: Some((work, watch)), target: None }
    }

    /// Has the end copy the first tensor to `target`.
    pub fn bound_for(mut self, target: Option<Tensor>) -> Self {
        self.target = target;
        self
    }

    /// Makes the result ready for use. For a card, that does not block.
    pub fn finish(mut self) -> Result<()> {
        self.follow()?;
        self.work.iter().try_for_each(|(work, watch)| watch.wait(work))?;
        Ok(self.target.take().map_or(Ok(()), |mut target| target.f_copy_(&self.tensors[0]))?)
    }

    fn follow(&mut self) -> Result<()> {
        self.ends.drain(..).try_for_each(|(own, end)| own.follow(&end))
    }
}

impl Drop for Transit {
    // A card gives freed memory to its stream's next tensor at once.
    fn drop(&mut self) {
        let _ = self.follow();
    }
}
