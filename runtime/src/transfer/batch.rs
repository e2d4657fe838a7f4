//! Runs a batch of dense copies, each by the fastest way between its two devices.

use std::sync::Arc;

use smallvec::SmallVec;
use tch::Kind;

use super::host::{self, Cast, Fill, Source};
use super::packing::{Packing, Place};
use super::staged::{self, Link, Stream, Upload};
use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::block::{Block, Form};
use crate::sys::inspect::{Facts, inspect};
use crate::sys::stream::{Event, queue_copies};
use crate::sys::threads;

/// A new tensor to make from one run of elements.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    origin: Origin<'a>,
    lane: Lane,
    trainable: bool,
}

#[derive(Clone, Copy)]
enum Origin<'a> {
    Tensor(&'a Facts<'a>),
    /// Elements in row-major order, and their shape.
    Bytes(Source<'a>, &'a [i64]),
}

/// Jobs that agree in these are packed and copied together.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Lane {
    from: AnyDevice,
    to: AnyDevice,
    cast: Cast,
}

/// Few results need no allocation.
pub(crate) type Tensors = SmallVec<[tch::Tensor; 4]>;

impl<'a> Job<'a> {
    /// A copy of a dense tensor, with its strides.
    pub fn of_tensor(
        facts: &'a Facts<'a>,
        device: AnyDevice,
        kind: Option<Kind>,
        trainable: bool,
    ) -> Result<Self> {
        let from = facts.kind()?;
        // Logical CPUs are one memory, so replicas on several of them are one batch.
        let device = if device.is_cpu() { AnyDevice::Cpu(0) } else { device };
        let lane = Lane {
            from: facts.device()?,
            to: device,
            cast: Cast { from, to: kind.unwrap_or(from) },
        };
        Ok(Self { origin: Origin::Tensor(facts), lane, trainable })
    }

    /// A row-major tensor of dtype `to`, from elements of dtype `from` on the host or in a file.
    pub fn of_bytes(
        source: Source<'a>,
        sizes: &'a [i64],
        from: Kind,
        to: Kind,
        device: AnyDevice,
    ) -> Self {
        let lane = Lane { from: AnyDevice::Cpu(0), to: device, cast: Cast { from, to } };
        Self { origin: Origin::Bytes(source, sizes), lane, trainable: false }
    }

    fn form(&self) -> Form<'a> {
        match self.origin {
            Origin::Tensor(facts) => Form::Like(facts),
            Origin::Bytes(_, sizes) => Form::RowMajor(sizes),
        }
    }

    fn result_bytes(&self) -> usize {
        self.form().elements().saturating_mul(self.lane.cast.to.elt_size_in_bytes())
    }

    /// The elements of a job that starts on the host.
    fn source(&self) -> Result<Source<'a>> {
        match self.origin {
            Origin::Tensor(facts) => facts.host_bytes().map(Source::Memory),
            Origin::Bytes(source, _) => Ok(source),
        }
    }

    /// The elements as a vector, where they are.
    fn flat(&self) -> Result<tch::Tensor> {
        match self.origin {
            Origin::Tensor(facts) => facts.flat(),
            Origin::Bytes(..) => inspect(&self.on_host()?)?.flat(),
        }
    }

    fn on_host(&self) -> Result<tch::Tensor> {
        let lane = Lane {
            to: AnyDevice::Cpu(0),
            cast: Cast { to: self.lane.cast.from, ..self.lane.cast },
            ..self.lane
        };
        Ok(within_host(&[Self { lane, trainable: false, ..*self }])?.remove(0))
    }
}

/// Makes the jobs' tensors, in order. When it returns, no copy is in flight.
pub(crate) fn run(jobs: &[Job<'_>]) -> Result<Tensors> {
    let mut lanes = SmallVec::<[Lane; 4]>::new();
    for job in jobs {
        if !lanes.contains(&job.lane) {
            lanes.push(job.lane);
        }
    }
    if lanes.len() == 1 {
        return run_lane(jobs);
    }
    let mut results = Vec::with_capacity(lanes.len());
    for &lane in &lanes {
        let own: Vec<_> = jobs.iter().copied().filter(|job| job.lane == lane).collect();
        results.push((lane, run_lane(&own)?.into_iter()));
    }
    let mut next = |job: &Job<'_>| results.iter_mut().find(|(lane, _)| *lane == job.lane)?.1.next();
    Ok(jobs.iter().filter_map(&mut next).collect())
}

/// Staging pays off from this many tensors, or from this many bytes.
const STAGED: (usize, usize) = (4, 1 << 20);

fn run_lane(jobs: &[Job<'_>]) -> Result<Tensors> {
    use AnyDevice::{Cpu, Cuda};
    let Lane { from, to, .. } = jobs[0].lane;
    let few = jobs.len() < STAGED.0 && jobs.iter().all(|job| job.result_bytes() < STAGED.1);
    match (from, to) {
        (Cpu(_), Cpu(_)) => within_host(jobs),
        (Cpu(_), Cuda(_)) if !few => upload(jobs, &mut Stream(to)),
        (Cuda(_), Cpu(_)) if !few => download(jobs, &mut Stream(from)),
        (Cuda(_), Cuda(_)) if !few => between_devices(jobs),
        _ => one_by_one(jobs),
    }
}

/// How many tensors a thread makes at a time.
const ADOPTIONS: usize = 128;

/// Puts each job's tensor on its place in `blocks`.
fn adopt(jobs: &[Job<'_>], packing: &Packing, blocks: &[Arc<Block>]) -> Result<Tensors> {
    let tensor = |(job, place): (&Job<'_>, &Place)| {
        blocks[place.block].tensor(place.bytes.start, job.lane.cast.to, job.form(), job.trainable)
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
            fills.push(Fill { to, from: job.source()? });
        }
        host::fill(&mut fills, jobs[0].lane.cast)
    })?;
    adopt(jobs, &packing, &blocks)
}

/// Packs the results on their device. Returns also a tensor of bytes on each block.
fn allocate(jobs: &[Job<'_>]) -> Result<(Packing, Vec<Arc<Block>>, Vec<tch::Tensor>)> {
    let packing = Packing::for_device(jobs.iter().map(Job::result_bytes));
    let block = |&len| {
        Block::on_device(len, jobs[0].lane.to).map(|(block, bytes)| (Arc::new(block), bytes))
    };
    let (blocks, buckets) = packing.blocks.iter().map(block).collect::<Result<_>>()?;
    Ok((packing, blocks, buckets))
}

pub(super) fn upload(jobs: &[Job<'_>], link: &mut impl Link) -> Result<Tensors> {
    let (packing, blocks, buckets) = allocate(jobs)?;
    let cast = jobs[0].lane.cast;
    let width = cast.to.elt_size_in_bytes();
    let mut uploads = Vec::with_capacity(buckets.len());
    for (bucket, len) in buckets.iter().zip(&packing.blocks) {
        uploads.push(Upload {
            to: inspect(bucket)?.alias(cast.to, 0, len / width)?,
            parts: Vec::new(),
        });
    }
    for (job, place) in jobs.iter().zip(&packing.places) {
        uploads[place.block]
            .parts
            .push((place.bytes.start / width..place.bytes.end / width, job.source()?));
    }
    staged::upload(&uploads, cast, link)?;
    adopt(jobs, &packing, &blocks)
}

pub(super) fn download(jobs: &[Job<'_>], link: &mut impl Link) -> Result<Tensors> {
    let packing = Packing::for_host(jobs.iter().map(Job::result_bytes));
    let sources = jobs.iter().map(Job::flat).collect::<Result<Vec<_>>>()?;
    let blocks = packing.fill_host(|targets| {
        staged::download(&sources, targets.collect(), jobs[0].lane.cast, link)
    })?;
    adopt(jobs, &packing, &blocks)
}

pub(super) fn between_devices(jobs: &[Job<'_>]) -> Result<Tensors> {
    let (packing, blocks, _) = allocate(jobs)?;
    let tensors = adopt(jobs, &packing, &blocks)?;
    let pair = |(job, to): (&Job<'_>, _)| Ok((inspect(to)?.flat()?, job.flat()?));
    queue_copies(&jobs.iter().zip(&tensors).map(pair).collect::<Result<Vec<_>>>()?)?;
    Event::now(jobs[0].lane.to)?.wait()?;
    Ok(tensors)
}

/// libtorch's own copy: for MPS, whose memory cannot be packed, and for a few small tensors.
pub(super) fn one_by_one(jobs: &[Job<'_>]) -> Result<Tensors> {
    let copy = |job: &Job<'_>| {
        let flat = job.flat()?.f_to_device_(job.lane.to.into(), job.lane.cast.to, false, true)?;
        let shaped = match job.form() {
            Form::Like(facts) => flat.f_as_strided(facts.sizes(), facts.strides(), 0)?,
            Form::RowMajor(sizes) => flat.f_view(sizes)?,
        };
        Ok(shaped.f_detach()?.f_set_requires_grad(job.trainable)?)
    };
    let tensors = jobs.iter().map(copy).collect::<Result<_>>()?;
    Event::now(jobs[0].lane.to)?.wait()?;
    Ok(tensors)
}
