//! Runs a batch of dense copies, each by the fastest way between its two devices.

use std::sync::Arc;

use smallvec::SmallVec;
use tch::Kind;

use super::host::{self, Cast, Fill, Source};
use super::packing::{Packing, Place};
use super::ring::Ring;
use super::staged::{self, OnCard, Parts};
use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::block::{Block, Form};
use crate::sys::inspect::{Facts, inspect};
use crate::sys::stream::Stream;
use crate::sys::threads;
use crate::tree::Order;

/// A new tensor to make as a copy of a dense one, with its strides.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    source: &'a Facts<'a>,
    lane: Lane,
    trainable: bool,
}

/// Jobs that agree in these are packed and copied together.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Lane {
    from: AnyDevice,
    to: AnyDevice,
    cast: Cast,
    /// From the host, it goes on the card's stream for copies.
    background: bool,
}

/// Few results need no allocation.
pub(super) type Tensors = SmallVec<[tch::Tensor; 4]>;

impl<'a> Job<'a> {
    pub fn new(source: &'a Facts<'a>, order: Order, trainable: bool) -> Result<Self> {
        let from = source.kind()?;
        let lane = Lane {
            from: source.device()?,
            // Logical CPUs are one memory, so replicas on several of them are one batch.
            to: if order.device.is_cpu() { AnyDevice::Cpu(0) } else { order.device },
            cast: Cast { from, to: order.kind.unwrap_or(from) },
            background: order.background,
        };
        Ok(Self { source, lane, trainable })
    }

    fn result_bytes(&self) -> usize {
        (self.source.elements as usize).saturating_mul(self.lane.cast.to.elt_size_in_bytes())
    }
}

/// A row-major host tensor of dtype `to`, from elements of dtype `from` in memory or in a file.
pub(crate) fn read(source: Source<'_>, sizes: &[i64], from: Kind, to: Kind) -> Result<tch::Tensor> {
    let form = Form::RowMajor(sizes);
    let packing =
        Packing::for_host(std::iter::once(form.elements().saturating_mul(to.elt_size_in_bytes())));
    let blocks = packing.fill_host(|targets| {
        let mut fills: Vec<_> = targets.map(|to| Fill { to, from: source }).collect();
        host::fill(&mut fills, Cast { from, to })
    })?;
    blocks[0].tensor(0, to, form, false)
}

/// Makes the jobs' tensors, in order. When it returns, no copy is in flight.
pub(super) fn run(jobs: &[Job<'_>]) -> Result<Tensors> {
    let mut lanes = SmallVec::<[Lane; 4]>::new();
    for job in jobs {
        if !lanes.contains(&job.lane) {
            lanes.push(job.lane);
        }
    }
    match lanes[..] {
        [Lane { from: AnyDevice::Cpu(_), to: AnyDevice::Cpu(_), .. }] => return within_host(jobs),
        [_] => return Ring::run(|ring| Ok(run_lanes(ring, &[jobs.to_vec()])?.remove(0))),
        _ => {}
    }
    let jobs_of = |&lane: &Lane| jobs.iter().copied().filter(|job| job.lane == lane).collect();
    let mut waiting: Vec<Vec<_>> = lanes.iter().map(jobs_of).collect();
    let mut results = Vec::with_capacity(lanes.len());
    Ring::run(|ring| {
        while !waiting.is_empty() {
            let mut together = vec![waiting.remove(0)];
            let replicas: Vec<_> =
                waiting.extract_if(.., |other| are_replicas(&together[0], other)).collect();
            together.extend(replicas);
            let tensors = run_lanes(ring, &together)?.into_iter().map(Tensors::into_iter);
            results.extend(together.iter().map(|jobs| jobs[0].lane).zip(tensors));
        }
        Ok(())
    })?;
    let mut next = |job: &Job<'_>| results.iter_mut().find(|(lane, _)| *lane == job.lane)?.1.next();
    Ok(jobs.iter().filter_map(&mut next).collect())
}

/// Whether two lanes take the same host elements to two cards.
fn are_replicas(a: &[Job<'_>], b: &[Job<'_>]) -> bool {
    let (first, second) = (a[0].lane, b[0].lane);
    let elements = |job: &Job<'_>| (job.source.storage, job.source.offset, job.source.elements);
    matches!(
        (first.from, first.to, second.to),
        (AnyDevice::Cpu(_), AnyDevice::Cuda(_), AnyDevice::Cuda(_))
    ) && first == Lane { to: first.to, ..second }
        && a.iter().map(elements).eq(b.iter().map(elements))
}

/// Staging pays off from this many tensors, or from this many bytes.
const STAGED: (usize, usize) = (4, 1 << 20);

/// The tensors of one lane, or of several that [are replicas](are_replicas).
fn run_lanes(ring: &mut Ring, lanes: &[Vec<Job<'_>>]) -> Result<Vec<Tensors>> {
    use AnyDevice::{Cpu, Cuda};
    let jobs = &lanes[0];
    let Lane { from, to, background, .. } = jobs[0].lane;
    let few = jobs.len() < STAGED.0 && jobs.iter().all(|job| job.result_bytes() < STAGED.1);
    Ok(vec![match (from, to) {
        (Cpu(_), Cpu(_)) => within_host(jobs)?,
        (Cpu(_), Cuda(card)) if background => upload_in_background(ring, jobs, card)?,
        (Cpu(_), Cuda(_)) if !few || lanes.len() > 1 => return upload(ring, lanes),
        (Cuda(card), Cpu(_)) if !few => download(ring, jobs, card)?,
        (Cuda(from), Cuda(to)) => between_cards(ring, jobs, from, to)?,
        _ => one_by_one(jobs)?,
    }])
}

/// How many tensors a thread makes at a time.
const ADOPTIONS: usize = 128;

/// Puts each job's tensor on its place in `blocks`.
fn adopt(jobs: &[Job<'_>], packing: &Packing, blocks: &[Arc<Block>]) -> Result<Tensors> {
    let tensor = |(job, place): (&Job<'_>, &Place)| {
        let form = Form::Like(job.source);
        blocks[place.block].tensor(place.bytes.start, job.lane.cast.to, form, job.trainable)
    };
    if jobs.len() <= ADOPTIONS {
        return jobs.iter().zip(&packing.places).map(tensor).collect();
    }
    // For small tensors, making them takes longer than copying them.
    let mut made: Vec<_> = jobs.chunks(ADOPTIONS).map(|_| Vec::new()).collect();
    let tasks = jobs.chunks(ADOPTIONS).zip(packing.places.chunks(ADOPTIONS)).zip(&mut made);
    threads::for_each(tasks.collect(), |((jobs, places), made), (): &mut ()| {
        *made = jobs.iter().zip(places).map(tensor).collect::<Result<_>>()?;
        Ok(())
    })?;
    let mut tensors = Tensors::with_capacity(jobs.len());
    tensors.extend(made.into_iter().flatten());
    Ok(tensors)
}

fn within_host(jobs: &[Job<'_>]) -> Result<Tensors> {
    let packing = Packing::for_host(jobs.iter().map(Job::result_bytes));
    let blocks = packing.fill_host(|targets| {
        let mut fills = SmallVec::<[_; 4]>::with_capacity(jobs.len());
        for (job, to) in jobs.iter().zip(targets) {
            fills.push(Fill { to, from: Source::Memory(job.source.host_bytes()?) });
        }
        host::fill(&mut fills, jobs[0].lane.cast)
    })?;
    adopt(jobs, &packing, &blocks)
}

/// The jobs' tensors on their card, yet to be written, and a vector on each of their buckets.
fn allocate(jobs: &[Job<'_>], packing: &Packing) -> Result<(Tensors, OnCard)> {
    let Lane { to, cast, .. } = jobs[0].lane;
    let card = to.card().expect("the lane ends on a card");
    let bucket = |&len: &usize| {
        let block = Arc::new(Block::on_card(len, card)?);
        let length = [(len / cast.to.elt_size_in_bytes()) as i64];
        Ok((block.tensor(0, cast.to, Form::RowMajor(&length), false)?, block))
    };
    let (vectors, blocks): (_, Vec<_>) =
        packing.blocks.iter().map(bucket).collect::<Result<_>>()?;
    Ok((adopt(jobs, packing, &blocks)?, (card, vectors)))
}

fn upload<'a>(ring: &mut Ring, lanes: &[impl AsRef<[Job<'a>]>]) -> Result<Vec<Tensors>> {
    let jobs = lanes[0].as_ref();
    let packing = Packing::for_device(jobs.iter().map(Job::result_bytes));
    let (cast, mut sources) = (jobs[0].lane.cast, vec![Parts::new(); packing.blocks.len()]);
    let width = cast.to.elt_size_in_bytes();
    for (job, Place { block, bytes }) in jobs.iter().zip(&packing.places) {
        let source = Source::Memory(job.source.host_bytes()?);
        sources[*block].push((bytes.start / width..bytes.end / width, source));
    }
    let allocated = lanes.iter().map(|jobs| allocate(jobs.as_ref(), &packing));
    let (tensors, cards) = allocated.collect::<Result<_>>()?;
    staged::upload(ring, &sources, cards, cast)?;
    Ok(tensors)
}

/// An upload that neither waits for the work on the current stream nor holds it up.
fn upload_in_background(ring: &mut Ring, jobs: &[Job<'_>], card: usize) -> Result<Tensors> {
    let user = Stream::current(card)?;
    let _copying = Stream::for_copies(card)?.enter()?;
    let tensors = upload(ring, &[jobs])?.remove(0);
    tensors.iter().try_for_each(|tensor| user.will_use(tensor))?;
    Ok(tensors)
}

fn sources_as_vectors(jobs: &[Job<'_>]) -> Result<Vec<tch::Tensor>> {
    jobs.iter().map(|job| job.source.flat()).collect()
}

fn download(ring: &mut Ring, jobs: &[Job<'_>], card: usize) -> Result<Tensors> {
    let packing = Packing::for_host(jobs.iter().map(Job::result_bytes));
    let sources = (card, sources_as_vectors(jobs)?);
    let blocks = packing.fill_host(|targets| {
        staged::download(ring, sources, targets.collect(), jobs[0].lane.cast)
    })?;
    adopt(jobs, &packing, &blocks)
}

fn between_cards(ring: &mut Ring, jobs: &[Job<'_>], from: usize, to: usize) -> Result<Tensors> {
    let (tensors, _) = allocate(jobs, &Packing::for_device(jobs.iter().map(Job::result_bytes)))?;
    let targets = tensors.iter().map(|tensor| inspect(tensor)?.flat()).collect::<Result<_>>()?;
    staged::between_cards(
        ring,
        (from, sources_as_vectors(jobs)?),
        (to, targets),
        jobs[0].lane.cast,
    )?;
    Ok(tensors)
}

/// libtorch's own copy, which blocks: for MPS, whose memory cannot be packed, and for a few small
/// tensors between the host and a card.
fn one_by_one(jobs: &[Job<'_>]) -> Result<Tensors> {
    let copy = |&Job { source, lane, trainable }: &Job<'_>| {
        let flat = source.flat()?.f_to_device_(lane.to.into(), lane.cast.to, false, true)?;
        let shaped = flat.f_as_strided(source.sizes(), source.strides(), 0)?;
        Ok(shaped.f_detach()?.f_set_requires_grad(trainable)?)
    };
    jobs.iter().map(copy).collect()
}
