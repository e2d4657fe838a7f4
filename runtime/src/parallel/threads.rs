//! The replicas' threads.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::locked::Locked;
use crate::sys::stream::{self, Stream};
use crate::sys::threads;

/// One long-lived thread for each replica on a CPU, and one for each card. Replicas on one card take
/// turns, since they share its stream and its random generator. A lone thread is the caller's.
pub(super) struct ReplicaThreads {
    /// Each replica's device.
    pub devices: Vec<AnyDevice>,
    /// The replicas of each thread.
    turns: Vec<Vec<usize>>,
    pool: Option<ThreadPool>,
}

impl ReplicaThreads {
    pub fn new(devices: Vec<AnyDevice>) -> Result<Self> {
        let mut turns = Vec::<Vec<usize>>::new();
        for (replica, device) in devices.iter().enumerate() {
            match turns.iter_mut().find(|turns| !device.is_cpu() && devices[turns[0]] == *device) {
                Some(turns) => turns.push(replica),
                None => turns.push(vec![replica]),
            }
        }
        let own: Vec<_> = turns.iter().map(|turns| devices[turns[0]]).collect();
        let pool = (own.len() > 1).then(|| start(&own)).transpose()?;
        Ok(Self { devices, turns, pool })
    }

    /// Whether there are several replicas, and none takes turns.
    pub fn are_concurrent(&self) -> bool {
        self.devices.len() > 1 && self.turns.len() == self.devices.len()
    }

    /// Names the `replica` in its `error`.
    pub fn blame(&self, replica: usize, verb: &str, error: Error) -> Error {
        error.within(format_args!("replica {replica}, on {}, {verb}", self.devices[replica]))
    }

    /// Runs `work` on each replica's input, on that replica's thread, and waits for all of them.
    /// On cards they use the caller's streams, so neither side needs to wait for what the other has queued.
    pub fn run<I: Send, O: Send>(
        &self,
        inputs: Vec<I>,
        work: impl Fn(usize, I) -> Result<O> + Sync,
    ) -> Result<Vec<O>> {
        let inputs: Vec<_> = inputs.into_iter().map(|input| Mutex::new(Some(input))).collect();
        let streams = Stream::current_on(&self.devices)?;
        let run = |&replica: &usize| {
            let input = inputs[replica].locked().take();
            let (device, input) = (self.devices[replica], input.expect("each input is taken once"));
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                stream::adopting(device, &streams, || work(replica, input))?
            }));
            let failed = |verb, error| self.blame(replica, verb, error);
            let panicked = |payload: Box<dyn Any + Send>| {
                Err(failed("panicked", Error::from_panic(&*payload)))
            };
            (
                replica,
                outcome.map_or_else(panicked, |result| {
                    result.map_err(|error| failed("failed", error))
                }),
            )
        };
        if self.devices.iter().filter(|device| device.is_cpu()).count() > 1 {
            threads::dismiss();
        }
        let turns = |thread: usize| Vec::from_iter(self.turns[thread].iter().map(run));
        let mut outcomes = match &self.pool {
            Some(pool) => {
                pool.broadcast(|thread| turns(thread.index())).into_iter().flatten().collect()
            }
            None => turns(0),
        };
        outcomes.sort_by_key(|&(replica, _)| replica);
        outcomes.into_iter().map(|(_, outcome)| outcome).collect()
    }
}

/// A thread for each of `devices`. Those for CPUs divide libtorch's threads among them.
fn start(devices: &[AnyDevice]) -> Result<ThreadPool> {
    let names: Vec<_> = devices.iter().map(|device| format!("replica on {device}")).collect();
    let pool = ThreadPoolBuilder::new().num_threads(devices.len()).stack_size(8 << 20);
    let pool = pool.thread_name(move |index| names[index].clone()).build().map_err(|error| {
        Error::new(ErrorKind::Replica, format!("could not start the replicas' threads: {error}"))
    })?;

    // libtorch keeps a count for each thread, and gives the last one set to threads yet to start.
    // The setter is not thread-safe.
    static SETTING: Mutex<()> = Mutex::new(());
    let _setting = SETTING.locked();
    let (all, turn) = (tch::get_num_threads(), Mutex::new(()));
    let share = all / devices.iter().filter(|device| device.is_cpu()).count().max(1) as i32;
    pool.broadcast(|thread| {
        let _turn = turn.lock();
        threads::set_own_count(if devices[thread.index()].is_cpu() { share.max(1) } else { 1 });
    });
    tch::set_num_threads(all);
    Ok(pool)
}
