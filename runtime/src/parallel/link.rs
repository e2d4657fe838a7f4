//! This process's connections to the other ranks of its job.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::channel::Channels;
use super::watch::{PATIENCE, Watch};
use crate::error::Result;
use crate::locked::Locked;
use crate::sys::group::{Group, Store, Work};

pub(super) struct Link {
    /// For small exchanges on the host, which the caller waits for. Tensors of a step go by `channels`.
    pub control: Group,
    pub watch: Arc<Watch>,
    prefix: String,
    interface: String,
    timeout: Duration,
    /// How many times groups have been formed, which makes their names differ.
    formed: AtomicUsize,
    agreed: Mutex<Agreed>,
}

/// What changes only where all ranks are together, and so is alike on all.
#[derive(Default)]
pub(super) struct Agreed {
    pub channels: Vec<Arc<Channels>>,
    /// The hash of the layout whose steps may begin with no exchange.
    pub usual: Option<u64>,
}

impl Link {
    /// An empty `interface` is the one that the machine's name resolves to.
    pub fn connect(
        store: Store,
        interface: &str,
        (rank, size): (usize, usize),
        timeout: Duration,
    ) -> Result<Self> {
        let prefix = super::rendezvous::fresh_prefix(&store, rank, size, timeout)?;
        let control = Group::join(&store, &prefix, interface, (rank, size), timeout)?;
        let (watch, interface) = (Watch::start(store, &prefix, rank, timeout)?, interface.into());
        let (formed, agreed) = Default::default();
        Ok(Self { control, watch, prefix, interface, timeout, formed, agreed })
    }

    pub fn agreed(&self) -> MutexGuard<'_, Agreed> {
        self.agreed.locked()
    }

    /// Joins the Gloo group whose lowest rank is `first`, at a `place` among its members. Each rank of the
    /// job must join one.
    pub fn group(&self, first: usize, place: (usize, usize)) -> Result<Group> {
        let name = format!("{}/{}/{first}", self.prefix, self.formed.fetch_add(1, Relaxed));
        Group::join(&self.watch.store, &name, &self.interface, place, self.timeout)
            .map_err(|error| self.watch.lost(&error))
    }

    /// Gives up the channels, whose exchanges may be half done. The next call forms new ones.
    pub fn abandon(&self) {
        self.watch.abort();
        *self.agreed() = Agreed::default();
    }

    /// Waits for an exchange of `control`.
    pub fn wait(&self, work: Result<Work>) -> Result<()> {
        self.wait_and(work, || ())
    }

    /// The same, with something to do now and then `meanwhile`.
    pub fn wait_and(&self, work: Result<Work>, meanwhile: impl Fn()) -> Result<()> {
        let wait = |work: Work| {
            while !work.wait(PATIENCE)? {
                meanwhile();
            }
            Ok(())
        };
        work.and_then(wait).map_err(|error| self.watch.lost(&error))
    }
}
