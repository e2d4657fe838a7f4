//! Copies [hollow](crate::sys::hollow) tensors: straight from their files where that can be done, and else
//! through host memory, one at a time.

use std::{hash::BuildHasher, sync::Arc};

use rustc_hash::FxBuildHasher;
use tch::Kind;

use super::batch::{self, Job, Tensors};
use super::host::{Cast, Source};
use super::{Request, transfer};
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::hollow::{self, InFile, Origin, Run};
use crate::sys::inspect::inspect;

/// A job's position, the origin of its source, and the place of its elements in a file.
type FromFile = (usize, Arc<dyn Origin>, Run);

/// As [`batch::run`], for jobs of which some have a hollow source.
pub(super) fn run(jobs: &[Job<'_>]) -> Result<(Tensors, bool)> {
    let mut copies = Copies { made: jobs.iter().map(|_| None).collect(), in_range: true };
    let mut from_file = Vec::<FromFile>::new();
    for (position, job) in jobs.iter().enumerate().filter(|(_, job)| job.source.hollow) {
        let written = || Error::new(ErrorKind::Invalid, "another thread wrote it meanwhile");
        let (origin, cast) = (job.source.origin().ok_or_else(written)?, job.direction.cast);
        if !job.needs_values {
            let copy = hollow::new(job.source, cast.to, Slice::of(job, origin, cast))?;
            copies.made[position] = Some(copy.f_set_requires_grad(job.trainable)?);
            continue;
        }
        // Two casts may round otherwise than one.
        let is_direct = |run: &Run| {
            (run.kind == cast.from || cast.from == cast.to) && job.direction.to != AnyDevice::Mps
        };
        if let Some(run) = origin.open()?.filter(is_direct) {
            // There may be more files than a process can have open.
            if from_file.first().is_some_and(|first| !Arc::ptr_eq(&first.2.file, &run.file)) {
                copies.read(jobs, &std::mem::take(&mut from_file))?;
            }
            from_file.push((position, origin, run));
            continue;
        }
        let values = Slice::of(job, origin, Cast { to: cast.from, ..cast }).values()?;
        let values = inspect(&values)?.alias(cast.from, 0, job.source.elements as usize)?;
        let values = values.f_as_strided(job.source.sizes(), job.source.strides(), 0)?;
        copies.add([(position, job.reading(&inspect(&values)?, None))])?;
    }
    copies.read(jobs, &from_file)?;
    copies.add(jobs.iter().copied().enumerate().filter(|(_, job)| !job.source.hollow))?;
    Ok((copies.made.into_iter().flatten().collect(), copies.in_range))
}

struct Copies {
    made: Vec<Option<tch::Tensor>>,
    in_range: bool,
}

impl Copies {
    fn add<'a>(&mut self, jobs: impl IntoIterator<Item = (usize, Job<'a>)>) -> Result<()> {
        let (positions, jobs): (Vec<_>, Vec<_>) = jobs.into_iter().unzip();
        let (tensors, in_range) = batch::run(&jobs)?;
        positions.into_iter().zip(tensors).for_each(|(at, copy)| self.made[at] = Some(copy));
        self.in_range &= in_range;
        Ok(())
    }

    /// Carries out jobs that are all in one file.
    fn read(&mut self, jobs: &[Job<'_>], from_file: &[FromFile]) -> Result<()> {
        let read = self.add(from_file.iter().map(|(position, _, Run { file, offset, kind })| {
            let job = jobs[*position];
            let offset = offset + job.source.offset as u64 * kind.elt_size_in_bytes() as u64;
            (*position, job.reading(job.source, Some((Source::File { file, offset }, *kind))))
        }));
        let file = from_file.first().and_then(|(_, origin, _)| origin.file());
        file.map_or(Ok(()), InFile::check_unchanged).and(read)
    }
}

/// Some of another origin's elements, perhaps in another dtype.
struct Slice {
    whole: Arc<dyn Origin>,
    offset: usize,
    elements: usize,
    from: Kind,
    to: Kind,
}

impl Slice {
    /// The origin of the copy that `job` makes with `cast`.
    fn of(job: &Job<'_>, whole: Arc<dyn Origin>, Cast { from, to }: Cast) -> Arc<dyn Origin> {
        let (offset, elements) = (job.source.offset as usize, job.source.elements as usize);
        if from == to && elements * to.elt_size_in_bytes() == job.source.storage_bytes as usize {
            return whole;
        }
        Arc::new(Self { whole, offset: if elements == 0 { 0 } else { offset }, elements, from, to })
    }
}

impl Origin for Slice {
    fn values(&self) -> Result<tch::Tensor> {
        let part = inspect(&self.whole.values()?)?.alias(self.from, self.offset, self.elements)?;
        let dtype = (self.to != self.from).then_some(self.to);
        transfer(&part, Request { dtype, ..Request::STAY })
    }

    fn steps(&self) -> usize {
        self.whole.steps() + 1
    }

    fn fingerprint(&self) -> Option<u64> {
        Some(FxBuildHasher.hash_one((
            self.whole.fingerprint()?,
            self.offset,
            self.elements,
            self.from,
        )))
    }

    fn file(&self) -> Option<&dyn InFile> {
        self.whole.file()
    }
}
