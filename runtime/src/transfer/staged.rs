//! Streams data to or from a device through a ring of staging buffers, so that the host packs or
//! unpacks one buffer while the device copies another.

use std::{collections::VecDeque, mem, ops::Range};

use super::host::{self, Cast, Fill, Source};
use super::packing::carve;
use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::bytes;
use crate::sys::inspect::inspect;
use crate::sys::stream::{Event, queue_copies};

/// How many staging buffers there are.
const RING: usize = 3;

/// The calls that need a device. Tests replace them with copies that happen as late as they may.
pub(super) trait Link {
    type Mark;

    /// The size of a staging buffer, in bytes.
    const BUFFER: usize;

    /// A tensor of `len` bytes that the device can copy to and from without blocking.
    fn buffer(&mut self, len: usize) -> Result<tch::Tensor>;

    /// Queues a copy into the first tensor of each pair from the second.
    fn queue(&mut self, pairs: Vec<(tch::Tensor, tch::Tensor)>) -> Result<()>;

    /// The point after everything queued so far.
    fn mark(&mut self) -> Result<Self::Mark>;

    fn wait(&mut self, mark: Self::Mark) -> Result<()>;
}

/// The calling thread's current stream on a GPU.
pub(super) struct Stream(pub AnyDevice);

impl Link for Stream {
    type Mark = Event;

    const BUFFER: usize = 16 << 20;

    fn buffer(&mut self, len: usize) -> Result<tch::Tensor> {
        bytes::pinned(len, self.0)
    }

    fn queue(&mut self, pairs: Vec<(tch::Tensor, tch::Tensor)>) -> Result<()> {
        queue_copies(&pairs)
    }

    fn mark(&mut self) -> Result<Event> {
        Event::now(self.0)
    }

    fn wait(&mut self, mark: Event) -> Result<()> {
        mark.wait()
    }
}

/// Some elements of one vector, and where they lie in a staging buffer.
struct Window {
    vector: usize,
    elements: Range<usize>,
    at: usize,
}

/// Cuts vectors of these lengths into loads of at most `capacity` elements.
fn loads(lengths: impl Iterator<Item = usize>, capacity: usize) -> Vec<Vec<Window>> {
    let mut loads: Vec<Vec<Window>> = Vec::new();
    let mut at = capacity;
    for (vector, length) in lengths.enumerate() {
        let mut start = 0;
        while start < length {
            if at == capacity {
                loads.push(Vec::new());
                at = 0;
            }
            let end = length.min(start + capacity - at);
            loads.last_mut().expect("pushed above").push(Window {
                vector,
                elements: start..end,
                at,
            });
            (at, start) = (at + end - start, end);
        }
    }
    loads
}

fn load_len(load: &[Window]) -> usize {
    load.last().map_or(0, |last| last.at + last.elements.len())
}

fn slice(vector: &tch::Tensor, elements: &Range<usize>) -> Result<tch::Tensor> {
    let facts = inspect(vector)?;
    facts.alias(facts.kind()?, facts.offset as usize + elements.start, elements.len())
}

/// Runs `stream`, and then waits for the device even if that failed.
fn finishing<L: Link>(link: &mut L, stream: impl FnOnce(&mut L) -> Result<()>) -> Result<()> {
    let streamed = stream(link);
    streamed.and(link.mark().and_then(|end| link.wait(end)))
}

/// A vector on the device, and the sources of its elements. Elements with no source get any value.
pub(super) struct Upload<'a> {
    pub to: tch::Tensor,
    pub parts: Vec<(Range<usize>, Source<'a>)>,
}

pub(super) fn upload<L: Link>(uploads: &[Upload<'_>], cast: Cast, link: &mut L) -> Result<()> {
    let wire = cast.wire();
    let (width, source_width) = (wire.elt_size_in_bytes(), cast.from.elt_size_in_bytes());
    let loads = loads(uploads.iter().map(|upload| upload.to.numel()), L::BUFFER / width);
    let mut in_flight = VecDeque::with_capacity(RING);
    finishing(link, |link| {
        for load in &loads {
            let oldest = if in_flight.len() == RING { in_flight.pop_front() } else { None };
            let mut buffer = match oldest {
                Some((mark, buffer)) => link.wait(mark).map(|()| buffer)?,
                None => link.buffer(load_len(&loads[0]) * width)?,
            };

            let mut parts = Vec::new();
            for Window { vector, elements, at } in load {
                for (part, source) in &uploads[*vector].parts {
                    let (start, end) = (part.start.max(elements.start), part.end.min(elements.end));
                    if start < end {
                        let byte = |element: usize| (at + element - elements.start) * width;
                        parts.push((
                            byte(start)..byte(end),
                            source.skip((start - part.start) * source_width),
                        ));
                    }
                }
            }
            let memory = bytes::host_bytes_mut(std::slice::from_mut(&mut buffer))?
                .remove(0)
                .expect("one tensor overlaps no other");
            let targets = carve(memory, parts.iter().map(|(bytes, _)| bytes.clone()));
            let mut fills: Vec<_> =
                targets.zip(&parts).map(|(to, &(_, from))| Fill { to, from }).collect();
            host::fill(&mut fills, Cast { to: wire, ..cast })?;

            let mut copies = Vec::with_capacity(load.len());
            for Window { vector, elements, at } in load {
                let to = slice(&uploads[*vector].to, elements)?;
                let mut from = inspect(&buffer)?.alias(wire, *at, elements.len())?;
                if wire != cast.to {
                    let arrived =
                        tch::Tensor::f_empty([elements.len() as i64], (wire, to.device()))?;
                    copies.push((arrived.shallow_clone(), mem::replace(&mut from, arrived)));
                }
                copies.push((to, from));
            }
            link.queue(copies)?;
            in_flight.push_back((link.mark()?, buffer));
        }
        Ok(())
    })
}

/// Fills each of `targets` from the vector at the same position in `sources`, on the device.
pub(super) fn download<L: Link>(
    sources: &[tch::Tensor],
    mut targets: Vec<&mut [u8]>,
    cast: Cast,
    link: &mut L,
) -> Result<()> {
    let wire = cast.wire();
    let (width, target_width) = (wire.elt_size_in_bytes(), cast.to.elt_size_in_bytes());
    let loads = loads(targets.iter().map(|target| target.len() / target_width), L::BUFFER / width);

    // Joining a load on the device costs far less than a copy for each small tensor.
    let request = |link: &mut L, load: &[Window], buffer: tch::Tensor| -> Result<_> {
        let pieces = load.iter().map(|window| slice(&sources[window.vector], &window.elements));
        let mut pieces = pieces.collect::<Result<Vec<_>>>()?;
        let joined =
            if pieces.len() == 1 { pieces.remove(0) } else { tch::Tensor::f_cat(&pieces, 0)? };
        link.queue(vec![(
            inspect(&buffer)?.alias(wire, 0, load_len(load))?,
            joined.f_to_kind(wire)?,
        )])?;
        Ok((link.mark()?, buffer))
    };

    finishing(link, |link| {
        let mut in_flight = VecDeque::with_capacity(RING);
        for load in loads.iter().take(RING) {
            let buffer = link.buffer(load_len(&loads[0]) * width)?;
            in_flight.push_back(request(link, load, buffer)?);
        }
        for (number, load) in loads.iter().enumerate() {
            let (mark, buffer) = in_flight.pop_front().expect("each load was requested");
            link.wait(mark)?;
            let arrived = inspect(&buffer)?.host_bytes()?;
            let fill = |Window { vector, elements, at }: &Window| {
                let (to, rest) =
                    mem::take(&mut targets[*vector]).split_at_mut(elements.len() * target_width);
                targets[*vector] = rest;
                Fill { to, from: Source::Memory(&arrived[at * width..]) }
            };
            host::fill(
                &mut load.iter().map(fill).collect::<Vec<_>>(),
                Cast { from: wire, ..cast },
            )?;
            if let Some(later) = loads.get(number + RING) {
                in_flight.push_back(request(link, later, buffer)?);
            }
        }
        Ok(())
    })
}

#[cfg(test)]
mod tests;
