//! Fetches the weights of the stages that rest elsewhere: each stage's when it runs, and meanwhile the next one's.
//!
//! A copy is used only if its source is still the same tensor with the same version.

use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::{fmt, thread};

use tch::{Kind, Tensor};

use super::{Copying, Request, transfer_each};
use crate::device::AnyDevice;
use crate::error::Result;
use crate::locked::Locked;
use crate::sys::autograd::with_versions;
use crate::sys::exit;
use crate::sys::inspect::{Dims, Id, inspect};
use crate::sys::stream::{self, Stream};
use crate::sys::tensors::WeakTensor;

/// A tensor that a stage needs a copy of, and the dtype for that if it is another.
pub(crate) struct Wanted(pub Tensor, pub Option<Kind>);

/// A storage, an offset, sizes, strides, a version, and the dtype of the copy.
type Key = (Id, i64, Dims, Dims, u32, Option<Kind>);

impl Wanted {
    /// Equal for two whose copies are. Each thread's instance of a shared model has handles of its own.
    fn key(&self) -> Result<Key> {
        let meta = inspect(&self.0)?;
        let (sizes, strides) = (meta.sizes().into(), meta.strides().into());
        Ok((meta.storage, meta.offset, sizes, strides, meta.version, self.1))
    }
}

/// What the stages of one plan share.
#[derive(Default)]
pub(crate) struct Lookahead(Mutex<State>);

#[derive(Default)]
struct State {
    /// For each stage, its device and what it wanted when it was last seen.
    stages: Vec<(AnyDevice, Vec<Remembered>)>,
    pending: Option<Pending>,
    worker: Option<Sender<Box<dyn FnOnce() + Send>>>,
}

type Remembered = (WeakTensor, Option<Kind>);

struct Pending {
    device: AnyDevice,
    /// The sources, which it keeps alive, and their keys when the copies began.
    sources: Vec<(Wanted, Key)>,
    copies: Receiver<Result<Vec<Tensor>>>,
}

impl Lookahead {
    /// Notes what the stage at `position` wants.
    pub fn register(&self, position: usize, device: AnyDevice, wanted: &[Wanted]) {
        let stages = &mut self.0.locked().stages;
        stages.resize_with(stages.len().max(position + 1), Default::default);
        let weak = wanted.iter().map(|Wanted(tensor, kind)| (WeakTensor::new(tensor), *kind));
        stages[position] = (device, weak.collect());
    }

    /// The copies of `wanted`, if they were fetched ahead. Any others are dropped.
    pub fn take(&self, device: AnyDevice, wanted: &[Wanted]) -> Option<Vec<Tensor>> {
        let pending = self.0.locked().pending.take()?;
        // After a failure the stage makes the copies itself, and so gets the error if it lasts.
        let copies = pending.copies.recv().ok()?.ok()?;
        let keys = pending.sources.into_iter().map(|(_, key)| Some(key));
        let is_current = keys.eq(wanted.iter().map(|wanted| wanted.key().ok()));
        (is_current && pending.device == device).then_some(copies)
    }

    /// Starts on the stage that follows the one at `position` and wants something.
    pub fn start_after(&self, position: usize, backward: bool) -> Result<()> {
        let mut state = self.0.locked();
        let wants = |&next: &usize| state.stages.get(next).is_some_and(|stage| !stage.1.is_empty());
        let next = match backward {
            true => (0..position).rfind(wants),
            false => (position + 1..state.stages.len()).find(wants),
        };
        let Some(next) = next.filter(|_| state.pending.is_none()) else { return Ok(()) };
        let (device, weak) = &state.stages[next];
        let alive = weak.iter().map(|(tensor, kind)| Some(Wanted(tensor.upgrade()?, *kind)));
        match (*device, alive.collect::<Option<Vec<_>>>()) {
            (device @ AnyDevice::Cuda(card), Some(wanted)) => state.start(device, card, wanted),
            (_, wanted) => read_ahead(&wanted.unwrap_or_default()),
        }
    }

    /// Copies `wanted` to `device`, on a card without holding up the work that is queued there.
    pub fn fetch(device: AnyDevice, wanted: &[Wanted]) -> Result<Vec<Tensor>> {
        let request = Request::to(device, Copying::IfNeeded);
        let request = Request { background: true, detached: true, lean: true, ..request };
        let each =
            wanted.iter().map(|&Wanted(ref tensor, dtype)| (tensor, Request { dtype, ..request }));
        with_versions(|| transfer_each(each))
    }
}

/// On the host, a second thread would only take a core from the stage that runs. So the system reads ahead.
fn read_ahead(wanted: &[Wanted]) -> Result<()> {
    // While the last one is open, the next shares its file.
    let mut _last = None;
    for Wanted(tensor, _) in wanted {
        let meta = inspect(tensor)?;
        if let Some(run) = meta.origin().and_then(|origin| origin.open().ok()?) {
            run.file.will_need(run.offset, meta.elements as usize * run.kind.elt_size_in_bytes());
            _last = Some(run);
        }
    }
    Ok(())
}

impl State {
    fn start(&mut self, device: AnyDevice, card: usize, wanted: Vec<Wanted>) -> Result<()> {
        let stream = Stream::current(card)?;
        let (earlier_work, (sender, copies)) = (stream.mark()?, mpsc::channel());
        let keyed = |one: &Wanted| Ok((Wanted(one.0.shallow_clone(), one.1), one.key()?));
        let sources = wanted.iter().map(keyed).collect::<Result<_>>()?;
        let running = exit::Running::new();
        let work = move || {
            // The stage before the one that runs has its memory until its kernels are done.
            let fetch = || earlier_work.wait().and_then(|()| Lookahead::fetch(device, &wanted));
            drop(sender.send(stream::adopting(device, &[stream], fetch).flatten()));
            drop((wanted, running));
        };
        if self.worker.is_none() {
            let (sender, works) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
            let thread = thread::Builder::new().name("typetorch-lookahead".into());
            self.worker = thread.spawn(|| works.into_iter().for_each(|f| f())).ok().map(|_| sender);
        }
        if self.worker.as_ref().is_some_and(|worker| worker.send(Box::new(work)).is_ok()) {
            self.pending = Some(Pending { device, sources, copies });
        }
        Ok(())
    }
}

impl fmt::Debug for Lookahead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Lookahead")
    }
}
