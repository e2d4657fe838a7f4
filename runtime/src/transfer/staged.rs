//! Streams vectors to, from and between cards, a chunk at a time.
//!
//! Elements cross in the narrower dtype, unless the card that would have to cast has no room to.

use std::{collections::VecDeque, mem, ops::Range};

use super::card::{CardEnd, Laid};
use super::chunk::{self, Chunk, Window};
use super::host::{self, Cast, Fill, Source};
use super::packing::carve;
use super::ring::{BUFFERS, Ring};
use crate::error::Result;
use crate::sys::bytes;
use crate::sys::inspect::inspect;
use crate::sys::stream::queue_copies;

/// Vectors of one dtype, and the card that they are on.
pub(super) type OnCard = (usize, Vec<tch::Tensor>);

/// Where the elements of one vector come from, in order. Those with no source get any value.
pub(super) type Parts<'a> = Vec<(Range<usize>, Source<'a>)>;

/// Queues copies that fill the vectors on each of `cards` from `sources`, which are read once.
pub(super) fn upload(
    ring: &mut Ring,
    sources: &[Parts<'_>],
    cards: Vec<OnCard>,
    cast: Cast,
) -> Result<()> {
    let end = |(card, vectors)| CardEnd::new(card, vectors, cast.to, cast.narrower());
    let ends = cards.into_iter().map(end).collect::<Result<Vec<_>>>()?;
    let wire = ends.iter().fold(cast.narrower(), |wire, end| end.wire_or_own(wire));
    for chunk in chunk::cut(&ends[0].vectors, wire.elt_size_in_bytes()) {
        let turn = ring.next(chunk.len * wire.elt_size_in_bytes(), ends[0].card)?;
        pack(ring.buffer(turn), &chunk, sources, Cast { to: wire, ..cast })?;
        for end in &ends {
            ring.queue(turn, end.card, |buffer| {
                end.receive(&chunk, wire, &Laid::on(buffer, &chunk, wire)?)
            })?;
        }
    }
    Ok(())
}

/// Writes the elements of `chunk` into a buffer of bytes.
fn pack(buffer: &mut tch::Tensor, chunk: &Chunk, sources: &[Parts<'_>], cast: Cast) -> Result<()> {
    let (width, source_width) = (cast.to.elt_size_in_bytes(), cast.from.elt_size_in_bytes());
    // Elements of the chunk, with their sources.
    let mut parts = Parts::new();
    for Window { vector, elements, at } in &chunk.windows {
        for (part, source) in &sources[*vector] {
            let (start, end) = (part.start.max(elements.start), part.end.min(elements.end));
            if start >= end {
                continue;
            }
            let place = at + start - elements.start..at + end - elements.start;
            let source = source.skip((start - part.start) * source_width);
            match parts.last_mut() {
                // Neighbours in a file take one system call.
                Some((last, from))
                    if last.end == place.start && from.meets(last.len() * source_width, source) =>
                {
                    last.end = place.end;
                }
                _ => parts.push((place, source)),
            }
        }
    }
    let memory = bytes::host_bytes_mut(std::slice::from_mut(buffer))?.remove(0);
    let places = parts.iter().map(|(place, _)| place.start * width..place.end * width);
    let targets = carve(memory.expect("one tensor overlaps no other"), places);
    let fills = targets.zip(&parts).map(|(to, &(_, from))| Fill { to, from });
    host::fill(&mut fills.collect::<Vec<_>>(), cast)
}

/// Fills each of `targets` from the vector at the same position on the card.
pub(super) fn download(
    ring: &mut Ring,
    (card, vectors): OnCard,
    mut targets: Vec<&mut [u8]>,
    cast: Cast,
) -> Result<()> {
    let end = CardEnd::new(card, vectors, cast.from, cast.narrower())?;
    let wire = end.wire_or_own(cast.narrower());
    let (width, target_width) = (wire.elt_size_in_bytes(), cast.to.elt_size_in_bytes());
    let chunks = chunk::cut(&end.vectors, width);
    let (mut unrequested, mut requested) = (chunks.iter(), VecDeque::new());
    loop {
        for chunk in unrequested.by_ref().take(BUFFERS - requested.len()) {
            let turn = ring.next(chunk.len * width, card)?;
            ring.queue(turn, card, |buffer| {
                Laid::on(buffer, chunk, wire)?.copy_from(&end.send(chunk, wire)?, chunk)
            })?;
            requested.push_back((chunk, turn));
        }
        let Some((chunk, turn)) = requested.pop_front() else { return Ok(()) };
        ring.wait(turn)?;
        let arrived = inspect(ring.buffer(turn))?.host_bytes()?;
        let fill = |Window { vector, elements, at }: &Window| {
            let (to, rest) =
                mem::take(&mut targets[*vector]).split_at_mut(elements.len() * target_width);
            targets[*vector] = rest;
            Fill { to, from: Source::Memory(&arrived[at * width..]) }
        };
        let mut fills: Vec<_> = chunk.windows.iter().map(fill).collect();
        host::fill(&mut fills, Cast { from: wire, ..cast })?;
    }
}

/// Queues copies into the vectors `to` from those at the same positions in `from`.
pub(super) fn between_cards(ring: &mut Ring, from: OnCard, to: OnCard, cast: Cast) -> Result<()> {
    // libtorch holds the target's stream back until a copy from another card is done.
    ring.will_queue(to.0)?;
    if from.0 == to.0 {
        return queue_copies(&to.1.into_iter().zip(from.1).collect::<Vec<_>>());
    }
    let from = CardEnd::new(from.0, from.1, cast.from, cast.narrower())?;
    let wire = from.wire_or_own(cast.narrower());
    let to = CardEnd::new(to.0, to.1, cast.to, wire)?;
    let chunks = chunk::cut(&from.vectors, wire.elt_size_in_bytes());
    chunks.iter().try_for_each(|chunk| to.receive(chunk, wire, &from.send(chunk, wire)?))
}
