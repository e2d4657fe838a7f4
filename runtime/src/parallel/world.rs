//! The processes of one job.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, path::Path, time::Duration};

use tch::Kind;

use super::collective::{Collective, Reduction};
use super::launch::{self, LaunchSettings};
use super::scatter::{Divisible, Splitter, share};
use super::{random, vote};
use crate::checkpoint::SaveOptions;
use crate::error::{Error, ErrorKind, Result};
use crate::parameters::Parameters;
use crate::sys::inspect::inspect;
use crate::sys::stream::queue_copies;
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
    timeout: Duration,
    /// `None` for a process that is alone.
    collective: Option<Arc<Mutex<Box<dyn Collective>>>>,
}

/// How many numbers can travel with the exchange that begins a call.
const ROOM: usize = 28;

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
        match &mut *JOINED.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(world)
                if world.size() > 1 && timeout.is_some_and(|timeout| timeout != world.timeout) =>
            {
                let message = "this process has joined its job already: set the timeout before making a `DataParallel`";
                Err(Error::new(ErrorKind::Invalid, message))
            }
            Some(world) => Ok(world.clone()),
            none => {
                let timeout = timeout.unwrap_or(Self::DEFAULT_TIMEOUT);
                let (place, collective) = launch::join(timeout)?;
                let collective = collective.map(|collective| Arc::new(Mutex::new(collective)));
                Ok(none.insert(Self { place, timeout, collective }).clone())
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

    /// Saves a value that is the same on all ranks, from rank 0. On every rank it returns once the
    /// file is complete, or with rank 0's error. A [`RngState`](crate::RngState) in it holds every
    /// rank's generators.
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
        self.begin("`save`", &mut [])?;
        let save = || if self.rank() == 0 { value.save_with(path, options) } else { Ok(()) };
        random::with_all_ranks(self, || self.fail_together(save()))
    }

    /// The first exchange of every call, which also sums a few `values`. It has one size, since Gloo
    /// aborts the process if the ranks' exchanges differ.
    pub(super) fn begin(&self, call: &str, values: &mut [f64]) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        let mut message = [&vote::of(call)[..], &[0.0; ROOM]].concat();
        message[4..][..values.len()].copy_from_slice(values);
        self.add_up(&mut message)?;
        if vote::is_unanimous(&message[..4], self.size()) {
            values.copy_from_slice(&message[4..][..values.len()]);
            return Ok(());
        }
        let (_, first) = self.first_text(Some(call))?.unwrap_or_default();
        let (rank, other) =
            self.first_text(Some(call).filter(|&call| call != first))?.unwrap_or_default();
        let message = format!(
            "the ranks are in different calls: rank 0 is in {first}, and rank {rank} in {other}; \
             `World::batches` gives every rank equally many steps"
        );
        Err(Error::new(ErrorKind::Replica, message))
    }

    fn exchange(&self, call: impl FnOnce(&mut dyn Collective) -> Result<()>) -> Result<()> {
        let Some(collective) = &self.collective else { return Ok(()) };
        call(&mut **collective.lock().unwrap_or_else(PoisonError::into_inner)).map_err(|error| {
            if error.kind() != ErrorKind::Torch {
                return error;
            }
            let (rank, timeout) = (self.rank(), self.timeout);
            let message = format!(
                "rank {rank} lost another rank, which died or was silent for {timeout:?}: {error}"
            );
            Error::new(ErrorKind::Replica, message)
        })
    }

    pub(super) fn reduce(&self, tensors: &[(&tch::Tensor, Reduction)]) -> Result<()> {
        self.exchange(|collective| collective.reduce(tensors))
    }

    /// As [`reduce`](Self::reduce) for many small host tensors of `f64` or `i64`, which travel together.
    pub(super) fn reduce_small(&self, tensors: &[(&tch::Tensor, Reduction)]) -> Result<()> {
        if self.size() == 1 {
            return Ok(());
        }
        let mut groups = Vec::new();
        for reduction in [Reduction::Sum, Reduction::Min, Reduction::Max] {
            for kind in [Kind::Double, Kind::Int64] {
                let alike = tensors
                    .iter()
                    .filter(|(tensor, own)| (tensor.kind(), *own) == (kind, reduction));
                let parts =
                    alike.map(|(tensor, _)| tensor.f_view(-1)).collect::<Result<Vec<_>, _>>()?;
                if !parts.is_empty() {
                    groups.push((tch::Tensor::f_cat(&parts, 0)?, reduction, parts));
                }
            }
        }
        self.reduce(&Vec::from_iter(
            groups.iter().map(|(joined, reduction, _)| (joined, *reduction)),
        ))?;
        groups.into_iter().try_for_each(|(joined, _, parts)| {
            let lengths: Vec<_> = parts.iter().map(|part| part.numel() as i64).collect();
            queue_copies(&Vec::from_iter(
                parts.into_iter().zip(joined.f_split_with_sizes(lengths, 0)?),
            ))
        })
    }

    pub(super) fn add_up(&self, values: &mut [f64]) -> Result<()> {
        if self.size() > 1 && !values.is_empty() {
            let tensor = tch::Tensor::f_from_slice(values)?;
            self.reduce(&[(&tensor, Reduction::Sum)])?;
            tensor.f_copy_data(values, values.len())?;
        }
        Ok(())
    }

    /// Gives a contiguous host tensor of any dtype the value that it has on rank `root`.
    pub(super) fn broadcast(&self, tensor: &tch::Tensor, root: usize) -> Result<()> {
        let bytes = inspect(tensor)?.flat()?.f_view_dtype(Kind::Uint8)?;
        self.exchange(|collective| collective.broadcast(&bytes, root))
    }

    /// Each rank's `bytes`.
    pub(super) fn gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut lengths = vec![0.0; self.size()];
        lengths[self.rank()] = bytes.len() as f64;
        self.add_up(&mut lengths)?;
        let own =
            |rank| if rank == self.rank() { bytes.into() } else { vec![0; lengths[rank] as usize] };
        let all = tch::Tensor::f_from_slice(&Vec::from_iter((0..self.size()).flat_map(own)))?;
        self.reduce(&[(&all, Reduction::Sum)])?;
        let mut all = Vec::<u8>::try_from(all)?.into_iter();
        Ok(lengths.iter().map(|&length| all.by_ref().take(length as usize).collect()).collect())
    }

    /// The text of the lowest rank that has one, with that rank.
    pub(super) fn first_text(&self, text: Option<&str>) -> Result<Option<(usize, String)>> {
        let mut lengths = vec![0.0; self.size()];
        lengths[self.rank()] = text.map_or(0, |text| text.len() + 1) as f64;
        self.add_up(&mut lengths)?;
        let Some(root) = lengths.iter().position(|&length| length > 0.0) else { return Ok(None) };
        let mut bytes = text.unwrap_or_default().as_bytes().to_vec();
        bytes.resize(lengths[root] as usize, 0);
        let tensor = tch::Tensor::f_from_slice(&bytes)?;
        self.broadcast(&tensor, root)?;
        let bytes = Vec::<u8>::try_from(tensor)?;
        Ok(Some((root, String::from_utf8_lossy(&bytes[..bytes.len() - 1]).into_owned())))
    }

    /// Fails on every rank if `outcome` is a failure on any.
    pub(super) fn fail_together<T>(&self, outcome: Result<T>) -> Result<T> {
        let text = outcome.as_ref().err().map(|error| serde_json::json!(error.parts()).to_string());
        let (first, value) = (self.first_text(text.as_deref()), outcome?);
        let Some((rank, text)) = first? else { return Ok(value) };
        let error =
            Error::from_parts(ErrorKind::Replica, serde_json::from_str(&text).unwrap_or_default());
        Err(error.within(format_args!("rank {rank} failed")))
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
