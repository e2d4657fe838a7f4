//! Streams vectors to, from and between cards, a chunk at a time.
//!
//! Elements cross in the narrower dtype, unless the card that would have to cast has no room to.

use std::collections::VecDeque;

use super::card::{CardEnd, ChunkData};
use super::chunk::{self, BUFFER, Chunk, Window};
use super::host::{self, Cast, Fill, Source};
use super::ring::{BUFFERS, Ring};
use crate::error::Result;
use crate::sys::bytes::Bytes;
use crate::sys::inspect::inspect;
use crate::sys::stream::queue_copies;

/// Vectors of one dtype, and the card that they are on.
pub(super) type OnCard = (usize, Vec<tch::Tensor>);

/// Queues copies that fill the vectors on each of `cards` from `sources`, which are read once.
pub(super) fn upload(
    ring: &mut Ring,
    sources: &[Source<'_>],
    cards: Vec<OnCard>,
    cast: Cast,
) -> Result<()> {
    let end = |on_card| CardEnd::new(ring, on_card, cast.to, cast.narrower());
    let ends = cards.into_iter().map(end).collect::<Result<Vec<_>>>()?;
    let wire = ends.iter().fold(cast.narrower(), |wire, end| end.wire_or_own(wire));
    for chunk in chunk::cut(&ends[0].vectors, BUFFER / wire.elt_size_in_bytes()) {
        let turn = ring.next(chunk.len * wire.elt_size_in_bytes())?;
        pack(inspect(ring.buffer(turn))?.bytes()?, &chunk, sources, Cast { to: wire, ..cast })?;
        for end in &ends {
            ring.queue(turn, end.card, |buffer| {
                end.receive(&chunk, wire, &ChunkData::on(buffer, &chunk, wire)?)
            })?;
        }
    }
    Ok(())
}

/// Writes the elements of `chunk` into `buffer`.
fn pack(buffer: Bytes<'_>, chunk: &Chunk, sources: &[Source<'_>], cast: Cast) -> Result<()> {
    let (width, source_width) = (cast.to.elt_size_in_bytes(), cast.from.elt_size_in_bytes());
    let mut fills = Vec::<Fill<'_>>::new();
    for Window { vector, elements, at } in &chunk.windows {
        let from = sources[*vector].skip(elements.start * source_width);
        let (start, end) = (at * width, (at + elements.len()) * width);
        match fills.last_mut() {
            // Neighbours in a file take one system call.
            Some(last) if last.from.meets(last.to.len() / width * source_width, from) => {
                last.to = buffer.slice(start - last.to.len()..end);
            }
            _ => fills.push(Fill { to: buffer.slice(start..end), from }),
        }
    }
    host::fill(&fills, cast).map(drop)
}

/// Fills each of `targets` from the vector at the same position on the card.
pub(super) fn download(
    ring: &mut Ring,
    (card, vectors): OnCard,
    targets: &[Bytes<'_>],
    cast: Cast,
) -> Result<()> {
    let end = CardEnd::new(ring, (card, vectors), cast.from, cast.narrower())?;
    let wire = end.wire_or_own(cast.narrower());
    let (width, target_width) = (wire.elt_size_in_bytes(), cast.to.elt_size_in_bytes());
    let chunks = chunk::cut(&end.vectors, BUFFER / width);
    let (mut unrequested, mut requested) = (chunks.iter(), VecDeque::new());
    loop {
        for chunk in unrequested.by_ref().take(BUFFERS - requested.len()) {
            let turn = ring.next(chunk.len * width)?;
            ring.queue(turn, card, |buffer| {
                ChunkData::on(buffer, chunk, wire)?.copy_from(&end.send(chunk, wire)?, chunk)
            })?;
            requested.push_back((chunk, turn));
        }
        let Some((chunk, turn)) = requested.pop_front() else { return Ok(()) };
        ring.wait(turn)?;
        let arrived = Source::Memory(inspect(ring.buffer(turn))?.bytes()?);
        let fill = |Window { vector, elements, at }: &Window| Fill {
            to: targets[*vector].slice(elements.start * target_width..elements.end * target_width),
            from: arrived.skip(at * width),
        };
        host::fill(
            &chunk.windows.iter().map(fill).collect::<Vec<_>>(),
            Cast { from: wire, ..cast },
        )?;
    }
}

/// Queues copies into the vectors `to` from those at the same positions in `from`.
pub(super) fn between_cards(ring: &mut Ring, from: OnCard, to: OnCard, cast: Cast) -> Result<()> {
    // libtorch holds the target's stream back until a copy from another card is done.
    ring.will_queue(to.0)?;
    if from.0 == to.0 {
        return queue_copies(&to.1.into_iter().zip(from.1).collect::<Vec<_>>());
    }
    let from = CardEnd::new(ring, from, cast.from, cast.narrower())?;
    let wire = from.wire_or_own(cast.narrower());
    let to = CardEnd::new(ring, to, cast.to, wire)?;
    let chunks = chunk::cut(&from.vectors, BUFFER / wire.elt_size_in_bytes());
    chunks.iter().try_for_each(|chunk| to.receive(chunk, wire, &from.send(chunk, wire)?))
}
