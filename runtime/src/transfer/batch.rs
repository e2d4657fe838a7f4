//! Runs a batch of dense copies, each by the fastest way between its two devices.

use smallvec::SmallVec;
use tch::Kind;

use super::hollow;
use super::host::{self, Cast, Fill, Source};
use super::overflow::can_overflow;
use super::request::Destination;
use super::ring::Ring;
use super::staged::{self, OnCard};
use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::block::{self, Block, Form};
use crate::sys::inspect::{TensorMeta, inspect};
use crate::sys::stream::Stream;
use crate::sys::{tensors, threads};

/// A new tensor to make as a copy of a dense one, with its strides.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub source: &'a TensorMeta<'a>,
    /// Where its elements are, if not in its memory.
    file: Option<Source<'a>>,
    pub direction: Direction,
    pub trainable: bool,
    /// These two are as in [`Destination`].
    pub needs_values: bool,
    lean: bool,
}

/// Jobs that agree in these are copied together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Direction {
    from: AnyDevice,
    pub to: AnyDevice,
    pub cast: Cast,
    /// From the host, it goes on the card's stream for copies.
    background: bool,
}

/// Holds up to four tensors without allocating.
pub(super) type Tensors = SmallVec<tch::Tensor, 4>;

impl<'a> Job<'a> {
    pub fn new(
        source: &'a TensorMeta<'a>,
        destination: Destination,
        trainable: bool,
    ) -> Result<Self> {
        let from = source.kind()?;
        let direction = Direction {
            from: source.device()?,
            // Logical CPUs are one memory, so replicas on several of them are one batch.
            to: if destination.device.is_cpu() { AnyDevice::Cpu(0) } else { destination.device },
            cast: Cast { from, to: destination.kind.unwrap_or(from) },
            background: destination.background,
        };
        let Destination { needs_values, lean, .. } = destination;
        Ok(Self { source, file: None, direction, trainable, needs_values, lean })
    }

    /// The same job for the elements of another host tensor, or for some of `kind` in a file.
    pub fn reading<'b>(
        self,
        source: &'b TensorMeta<'b>,
        file: Option<(Source<'b>, Kind)>,
    ) -> Job<'b> {
        let Self { mut direction, trainable, needs_values, lean, .. } = self;
        file.inspect(|&(_, kind)| direction.cast.from = kind);
        Job { source, file: file.map(|file| file.0), direction, trainable, needs_values, lean }
    }

    fn elements(&self) -> Result<Source<'a>> {
        self.file.map_or_else(|| self.source.bytes().map(Source::Memory), Ok)
    }

    fn result_bytes(&self) -> usize {
        (self.source.elements as usize).saturating_mul(self.direction.cast.to.elt_size_in_bytes())
    }
}

/// A row-major host tensor of dtype `to`, from elements of dtype `from` in memory or in a file.
pub(crate) fn read(source: Source<'_>, sizes: &[i64], from: Kind, to: Kind) -> Result<tch::Tensor> {
    let tensor = block::allocate(sizes, to, AnyDevice::Cpu(0))?;
    host::fill(&[Fill { to: inspect(&tensor)?.bytes()?, from: source }], Cast { from, to })?;
    Ok(tensor)
}

/// Makes the jobs' tensors, and says whether it is known already that no cast overflowed. When it
/// returns, no copy is in flight.
pub(super) fn run(jobs: &[Job<'_>]) -> Result<(Tensors, bool)> {
    if jobs.iter().any(|job| job.source.hollow && job.file.is_none()) {
        return hollow::run(jobs);
    }
    let mut directions = SmallVec::<Direction, 4>::new();
    for job in jobs {
        if !directions.contains(&job.direction) {
            directions.push(job.direction);
        }
    }
    if let [Direction { from: AnyDevice::Cpu(_), to: AnyDevice::Cpu(_), .. }] = directions[..] {
        return within_host(jobs);
    }
    let jobs_of = |&direction: &Direction| {
        jobs.iter().copied().filter(|job| job.direction == direction).collect()
    };
    let mut waiting: Vec<Vec<_>> = directions.iter().map(jobs_of).collect();
    let mut results = Vec::with_capacity(directions.len());
    Ring::run(|ring| {
        ring.lean = jobs.iter().any(|job| job.lean);
        while !waiting.is_empty() {
            let mut together = vec![waiting.remove(0)];
            let replicas: Vec<_> =
                waiting.extract_if(.., |other| are_replicas(&together[0], other)).collect();
            together.extend(replicas);
            for (jobs, tensors) in together.iter().zip(run_directions(ring, &together)?) {
                results.push((jobs[0].direction, tensors.into_iter()));
            }
        }
        Ok(())
    })?;
    let mut next = |job: &Job<'_>| {
        results.iter_mut().find(|(direction, _)| *direction == job.direction)?.1.next()
    };
    let in_range = directions.iter().all(|way| !can_overflow(way.cast.from, way.cast.to));
    Ok((jobs.iter().filter_map(&mut next).collect(), in_range))
}

/// Whether two directions take the same host elements to two cards.
fn are_replicas(a: &[Job<'_>], b: &[Job<'_>]) -> bool {
    let (first, second) = (a[0].direction, b[0].direction);
    let elements = |job: &Job<'_>| (job.source.storage, job.source.offset, job.source.elements);
    matches!(
        (first.from, first.to, second.to),
        (AnyDevice::Cpu(_), AnyDevice::Cuda(_), AnyDevice::Cuda(_))
    ) && first == Direction { to: first.to, ..second }
        && a.iter().map(elements).eq(b.iter().map(elements))
}

/// Staging pays off from this many tensors, or from this many bytes.
const STAGED: (usize, usize) = (4, 1 << 20);

/// The tensors of one direction, or of several that [are replicas](are_replicas).
fn run_directions(ring: &mut Ring, directions: &[Vec<Job<'_>>]) -> Result<Vec<Tensors>> {
    use AnyDevice::{Cpu, Cuda};
    let jobs = &directions[0];
    let Direction { from, to, background, .. } = jobs[0].direction;
    let few = jobs.len() < STAGED.0
        && jobs.iter().all(|job| job.result_bytes() < STAGED.1 && job.file.is_none());
    Ok(match (from, to) {
        (Cpu(_), Cpu(_)) => vec![within_host(jobs)?.0],
        (Cpu(_), Cuda(card)) if background => vec![upload_in_background(ring, jobs, card)?],
        (Cpu(_), Cuda(_)) if !few || directions.len() > 1 || !Ring::waits() => {
            upload(ring, directions)?
        }
        (Cuda(card), Cpu(_)) if !few => vec![download(ring, jobs, card)?],
        (Cuda(card), Cuda(_)) => vec![between_cards(ring, jobs, card)?],
        _ => vec![one_by_one(jobs)?],
    })
}

/// How many tensors a thread makes at a time.
const TENSORS_PER_TASK: usize = 128;

/// Wraps each job's block in a tensor.
fn make_tensors(jobs: &[Job<'_>], blocks: SmallVec<Block, 4>) -> Result<Tensors> {
    let tensor = |(job, block): (&Job<'_>, Block)| {
        block.into_tensor(job.direction.cast.to, Form::Like(job.source), job.trainable)
    };
    if jobs.len() <= TENSORS_PER_TASK {
        return jobs.iter().zip(blocks).map(tensor).collect();
    }
    // For small tensors, making them takes longer than copying them.
    let mut blocks = blocks.into_iter();
    let mut made: Vec<_> = jobs.chunks(TENSORS_PER_TASK).map(|_| Vec::new()).collect();
    let tasks =
        jobs.chunks(TENSORS_PER_TASK).map(|jobs| Vec::from_iter(jobs.iter().zip(&mut blocks)));
    threads::for_each(tasks.zip(&mut made).collect(), |(task, made), (): &mut ()| {
        *made = task.into_iter().map(tensor).collect::<Result<_>>()?;
        Ok(())
    })?;
    let mut tensors = Tensors::with_capacity(jobs.len());
    tensors.extend(made.into_iter().flatten());
    Ok(tensors)
}

fn place(jobs: &[Job<'_>]) -> Result<SmallVec<Block, 4>> {
    Block::for_results(jobs.iter().map(Job::result_bytes))
}

fn within_host(jobs: &[Job<'_>]) -> Result<(Tensors, bool)> {
    let places = place(jobs)?;
    let mut fills = SmallVec::<_, 4>::with_capacity(jobs.len());
    for (job, place) in jobs.iter().zip(&places) {
        fills.push(Fill { to: place.bytes(), from: job.elements()? });
    }
    let infinite = host::fill_for(jobs[0].direction.background, &fills, jobs[0].direction.cast)?;
    drop(fills);
    Ok((make_tensors(jobs, places)?, !infinite))
}

/// The jobs' tensors on their card, yet to be written, and the same as vectors.
fn allocate(jobs: &[Job<'_>]) -> Result<(Tensors, OnCard)> {
    let Direction { to, cast, background, .. } = jobs[0].direction;
    let empty = |&Job { source, trainable, .. }: &Job<'_>| {
        let tensor = match background {
            true => tensors::empty_for_streams(source, (cast.to, to.into()))?,
            false => tch::Tensor::f_empty_strided(
                source.sizes(),
                source.strides(),
                (cast.to, to.into()),
            )?,
        };
        let vector = inspect(&tensor)?.flat()?;
        Ok((if trainable { tensor.f_set_requires_grad(true)? } else { tensor }, vector))
    };
    let (tensors, vectors) = jobs.iter().map(empty).collect::<Result<_>>()?;
    Ok((tensors, (to.card().expect("the copy ends on a card"), vectors)))
}

fn upload<'a>(ring: &mut Ring, directions: &[impl AsRef<[Job<'a>]>]) -> Result<Vec<Tensors>> {
    let jobs = directions[0].as_ref();
    let sources = jobs.iter().map(Job::elements).collect::<Result<Vec<_>>>()?;
    let (tensors, cards) =
        directions.iter().map(|jobs| allocate(jobs.as_ref())).collect::<Result<_>>()?;
    staged::upload(ring, &sources, cards, jobs[0].direction.cast)?;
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
    let places = place(jobs)?;
    let targets: Vec<_> = places.iter().map(Block::bytes).collect();
    staged::download(ring, (card, sources_as_vectors(jobs)?), &targets, jobs[0].direction.cast)?;
    make_tensors(jobs, places)
}

fn between_cards(ring: &mut Ring, jobs: &[Job<'_>], from: usize) -> Result<Tensors> {
    let (tensors, targets) = allocate(jobs)?;
    staged::between_cards(
        ring,
        (from, sources_as_vectors(jobs)?),
        targets,
        jobs[0].direction.cast,
    )?;
    Ok(tensors)
}

/// libtorch's own copy, which blocks: for MPS, and for a few small tensors between the host and a card.
fn one_by_one(jobs: &[Job<'_>]) -> Result<Tensors> {
    let copy = |&Job { source, direction, trainable, .. }: &Job<'_>| {
        let flat =
            source.flat()?.f_to_device_(direction.to.into(), direction.cast.to, false, true)?;
        let shaped = flat.f_as_strided(source.sizes(), source.strides(), 0)?;
        Ok(shaped.f_detach()?.f_set_requires_grad(trainable)?)
    };
    jobs.iter().map(copy).collect()
}
