//! The processes of one job.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::{fmt, path::Path, time::Duration};

use super::control::ROOM;
use super::launch::{self, LaunchSettings};
use super::link::Link;
use super::saving;
use super::scatter::{Divisible, Splitter, share};
use crate::checkpoint::SaveOptions;
use crate::error::{Error, ErrorKind, Result};
use crate::locked::Locked;
use crate::parameters::Parameters;
use crate::transfer::Request;

/// The processes that train together: those that `torchrun` started, or this one alone.
///
/// The calls that return a `Result`, but for [`shard`](Self::shard), exchange data, so every rank
/// must make them, in the same order. If they do not, each gets an error that names two ranks' calls.
///
/// ```
/// let world = typetorch::World::join()?;
/// let [items] = world.sum([world.share(10).len() as f64])?;
/// assert_eq!(items, 10.0);
/// # Ok::<(), typetorch::Error>(())
/// ```
#[derive(Clone)]
pub struct World {
    place: LaunchSettings,
    pub(super) timeout: Duration,
    /// `None` for a process that is alone.
    pub(super) link: Option<Arc<Link>>,
}

impl World {
    /// How long a rank waits for the others, unless [`join_with_timeout`](Self::join_with_timeout) says otherwise.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

    /// Joins the job, or returns the world that this process has joined already.
    #[doc(alias("init_process_group"))]
    pub fn join() -> Result<Self> {
        Self::join_once(None)
    }

    /// As [`join`](Self::join). Waiting longer than `timeout` for another rank is then an error.
    pub fn join_with_timeout(timeout: Duration) -> Result<Self> {
        Self::join_once(Some(timeout))
    }

    fn join_once(timeout: Option<Duration>) -> Result<Self> {
        static JOINED: Mutex<Option<World>> = Mutex::new(None);
        match &mut *JOINED.locked() {
            Some(world)
                if world.size() > 1 && timeout.is_some_and(|timeout| timeout != world.timeout) =>
            {
                let message = "this process has joined its job already: set the timeout before making a `DataParallel`";
                Err(Error::new(ErrorKind::Invalid, message))
            }
            Some(world) => Ok(world.clone()),
            none => {
                let timeout = timeout.unwrap_or(Self::DEFAULT_TIMEOUT);
                let (place, link) = launch::join(timeout)?;
                Ok(none.insert(Self { place, timeout, link: link.map(Arc::new) }).clone())
            }
        }
    }

    /// This process's number, from 0.
    #[doc(alias("get_rank"))]
    pub fn rank(&self) -> usize {
        self.place.rank.into()
    }

    /// This process's number among those on its machine, which usually picks its GPU.
    pub fn local_rank(&self) -> usize {
        self.place.local_rank.into()
    }

    /// How many processes there are.
    #[doc(alias("get_world_size"))]
    pub fn size(&self) -> usize {
        self.place.size.into()
    }

    /// This rank's share of `count` items. No item is repeated or dropped, so shares may differ by one.
    /// For a training loop, use [`batches`](Self::batches).
    pub fn share(&self, count: usize) -> Range<usize> {
        share(count, self.rank(), self.size())
    }

    /// This rank's part of `count` items, in batches of up to `size`. Every rank gets equally many
    /// batches, and so takes equally many steps: the last may be short, or empty. No item is repeated
    /// or dropped.
    ///
    /// # Panics
    /// If `size` is 0.
    #[track_caller]
    #[doc(alias("DistributedSampler"))]
    pub fn batches(
        &self,
        count: usize,
        size: usize,
    ) -> impl ExactSizeIterator<Item = Range<usize>> + use<> {
        assert!(size > 0, "a batch must have room for at least one item");
        let (rank, ranks, step) = (self.rank(), self.size(), size.saturating_mul(self.size()));
        (0..count).step_by(step).map(move |start| {
            let own = share(step.min(count - start), rank, ranks);
            start + own.start..start + own.end
        })
    }

    /// This rank's [`share`](Self::share) of the rows of a batch that every rank has.
    pub fn shard<X: Divisible>(&self, batch: &X) -> Result<X::Shard> {
        let mut splitter = Splitter::new(self.size());
        let mut shard = splitter.cut(batch, self.rank(), Request::STAY)?;
        splitter.finish([&mut shard as _])?;
        Ok(shard)
    }

    /// The sum of each value over all ranks. For a mean, sum a total and a count, and divide.
    #[doc(alias("all_reduce"))]
    pub fn sum<const N: usize>(&self, mut values: [f64; N]) -> Result<[f64; N]> {
        let (first, rest) = values.split_at_mut(N.min(ROOM));
        self.begin(&format!("`sum` of {N} values"), first)?;
        self.add_up(rest)?;
        Ok(values)
    }

    /// Saves a value that is the same on all ranks, or sharded over them. On every rank it returns once the
    /// checkpoint is complete, or with the error. A [`RngState`](crate::RngState) in it holds every rank's
    /// generators.
    ///
    /// Rank 0 writes one file. A folder gets shards and an index, of which each rank writes what it holds.
    /// `path` means a folder if it is one or ends in `/`. For a value that is sharded over ranks, so does a new one
    /// that does not end in `.safetensors`.
    pub fn save(&self, value: &impl Parameters, path: impl AsRef<Path>) -> Result<()> {
        self.save_with(value, path, &SaveOptions::new())
    }

    /// As [`save`](Self::save), with options.
    pub fn save_with(
        &self,
        value: &impl Parameters,
        path: impl AsRef<Path>,
        options: &SaveOptions,
    ) -> Result<()> {
        saving::save(self, value, path.as_ref(), options)
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("World")
            .field("rank", &self.rank())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
