//! The replicas' threads.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Mutex, PoisonError};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::stream::{self, Stream};
use crate::sys::threads;

/// One long-lived thread for each device. A lone replica runs on the caller's thread.
pub(super) struct Crew {
    pub devices: Vec<AnyDevice>,
    pool: Option<ThreadPool>,
}

impl Crew {
    pub fn new(devices: Vec<AnyDevice>) -> Result<Self> {
        if devices.len() == 1 {
            return Ok(Self { devices, pool: None });
        }
        let names: Vec<_> = devices.iter().map(|device| format!("replica on {device}")).collect();
        let pool = ThreadPoolBuilder::new()
            .num_threads(devices.len())
            .thread_name(move |index| names[index].clone());
        let pool = pool.stack_size(8 << 20).build().map_err(|error| {
            Error::new(
                ErrorKind::Replica,
                format!("could not start the replicas' threads: {error}"),
            )
        })?;

        // libtorch keeps a count for each thread, and gives the last one set to threads yet to
        // start. The setter is not thread-safe.
        static SETTING: Mutex<()> = Mutex::new(());
        let _setting = SETTING.lock().unwrap_or_else(PoisonError::into_inner);
        let (all, turn) = (tch::get_num_threads(), Mutex::new(()));
        let share = all / devices.iter().filter(|device| device.is_cpu()).count().max(1) as i32;
        pool.broadcast(|thread| {
            let _turn = turn.lock();
            threads::set_own_count(if devices[thread.index()].is_cpu() { share.max(1) } else { 1 });
        });
        tch::set_num_threads(all);
        Ok(Self { devices, pool: Some(pool) })
    }

    /// Runs `work` on each replica's input, on that replica's thread, and waits for all of them.
    /// No replica waits for another, so an error or a panic cannot hang the rest. On cards they use
    /// the caller's streams, so neither side needs to wait for what the other has queued.
    pub fn run<I: Send, O: Send>(
        &self,
        inputs: Vec<I>,
        work: impl Fn(I) -> Result<O> + Sync,
    ) -> Result<Vec<O>> {
        let inputs: Vec<_> = inputs.into_iter().map(|input| Mutex::new(Some(input))).collect();
        let streams = Stream::current_on(&self.devices)?;
        let run = |index: usize| {
            let input = inputs[index].lock().unwrap_or_else(PoisonError::into_inner).take();
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
                let input = input.expect("each input is taken once");
                stream::adopting(self.devices[index], &streams, || work(input))?
            }));
            let (kind, what) = match outcome {
                Ok(Ok(output)) => return Ok(output),
                Ok(Err(error)) => (error.kind(), format!("failed: {error}")),
                Err(payload) => {
                    let text = payload
                        .downcast_ref::<String>()
                        .map(String::as_str)
                        .or(payload.downcast_ref::<&str>().copied());
                    (
                        text.and_then(Error::kind_in).unwrap_or(ErrorKind::Replica),
                        format!("panicked: {}", text.unwrap_or("no message")),
                    )
                }
            };
            Err(Error::new(kind, format!("replica {index}, on {}, {what}", self.devices[index])))
        };
        if self.devices.iter().filter(|device| device.is_cpu()).count() > 1 {
            threads::dismiss();
        }
        match &self.pool {
            Some(pool) => pool.broadcast(|thread| run(thread.index())).into_iter().collect(),
            None => Ok(vec![run(0)?]),
        }
    }
}
