//! The processes of one job.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, path::Path, time::Duration};

use super::collective::Collective;
use super::launch::{self, Place};
use super::scatter::{Cutter, Divisible, share};
use crate::error::{Error, ErrorKind, Result};
use crate::parameters::Parameters;
use crate::tree::Request;

/// The processes that train together: those that `torchrun` started, or this one alone.
///
/// The calls that return a `Result`, but for [`shard`](Self::shard), exchange data, so every rank
/// must make them, in the same order.
#[derive(Clone)]
pub struct World {
    place: Place,
    timeout: Duration,
    collective: Arc<Mutex<Box<dyn Collective>>>,
}

impl World {
    /// How long a rank waits for the others, unless [`join_with_timeout`](Self::join_with_timeout) says otherwise.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

    /// Joins the job, or returns the world that this process has joined already.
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
                Ok(none
                    .insert(Self { place, timeout, collective: Arc::new(Mutex::new(collective)) })
                    .clone())
            }
        }
    }

    /// This process's number, from 0.
    pub fn rank(&self) -> usize {
        self.place.rank.into()
    }

    /// This process's number among those on its machine, which usually picks its GPU.
    pub fn local_rank(&self) -> usize {
        self.place.local_rank.into()
    }

    /// How many processes there are.
    pub fn size(&self) -> usize {
        self.place.size.into()
    }

    /// This rank's share of `count` items. No item is repeated or dropped, so shares may differ by one.
    pub fn share(&self, count: usize) -> Range<usize> {
        share(count, self.rank(), self.size())
    }

    /// This rank's [`share`](Self::share) of the rows of a batch that every rank has.
    pub fn shard<X: Divisible>(&self, batch: &X) -> Result<X::Shard> {
        let mut cutter = Cutter::new(self.size());
        let mut shard = cutter.cut(batch, self.rank(), Request::STAY)?;
        cutter.finish(&mut [&mut shard])?;
        Ok(shard)
    }

    /// The sum of each value over all ranks. For a mean, sum a total and a count, and divide.
    pub fn sum<const N: usize>(&self, mut values: [f64; N]) -> Result<[f64; N]> {
        self.sum_in_place(&mut values)?;
        Ok(values)
    }

    /// Saves a value that is the same on all ranks, from rank 0. On every rank it returns once the
    /// file is complete, or with rank 0's error.
    pub fn save(&self, value: &impl Parameters, path: impl AsRef<Path>) -> Result<()> {
        self.agree(if self.rank() == 0 { value.save(path) } else { Ok(()) })
    }

    pub(super) fn exchange(
        &self,
        call: impl FnOnce(&mut dyn Collective) -> Result<()>,
    ) -> Result<()> {
        call(&mut **self.collective.lock().unwrap_or_else(PoisonError::into_inner)).map_err(
            |error| match self.size() {
                1 => error,
                _ => Error::new(
                    ErrorKind::Replica,
                    format!(
                        "rank {} lost another rank, which died or was silent for {:?}: {error}",
                        self.rank(),
                        self.timeout
                    ),
                ),
            },
        )
    }

    pub(super) fn sum_in_place(&self, values: &mut [f64]) -> Result<()> {
        if self.size() > 1 && !values.is_empty() {
            let tensor = tch::Tensor::f_from_slice(values)?;
            self.exchange(|collective| collective.sum(&[vec![&tensor]]))?;
            tensor.f_copy_data(values, values.len())?;
        }
        Ok(())
    }

    /// The text of the lowest rank that has one, with that rank.
    pub(super) fn first_text(&self, text: Option<&str>) -> Result<Option<(usize, String)>> {
        let mut lengths = vec![0.0; self.size()];
        lengths[self.rank()] = text.map_or(0, |text| text.len() + 1) as f64;
        self.sum_in_place(&mut lengths)?;
        let Some(root) = lengths.iter().position(|&length| length > 0.0) else { return Ok(None) };
        let mut bytes = text.unwrap_or_default().as_bytes().to_vec();
        bytes.resize(lengths[root] as usize, 0);
        let tensor = tch::Tensor::f_from_slice(&bytes)?;
        self.exchange(|collective| collective.broadcast(&tensor, root))?;
        let bytes = Vec::<u8>::try_from(tensor)?;
        Ok(Some((root, String::from_utf8_lossy(&bytes[..bytes.len() - 1]).into_owned())))
    }

    /// Fails on every rank if `outcome` is a failure on any.
    pub(super) fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        let first = self.first_text(outcome.as_ref().err().map(Error::to_string).as_deref());
        let value = outcome?;
        match first? {
            Some((rank, message)) => {
                Err(Error::new(ErrorKind::Replica, format!("rank {rank} failed: {message}")))
            }
            None => Ok(value),
        }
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
