//! Gathers a sharded model's weights for one replica, as its stages ask for them.

mod script;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use self::script::{Active, Run, Step};
use super::call::{Call, on_streams};
use super::division::OUTSIDE;
use super::summation::Summation;
use super::units::{self, Unit};
use super::vote;
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::locked::Locked;
use crate::sys::autograd::{recording, with_versions};
use crate::sys::inspect::Id;
use crate::sys::node::Hook;
use crate::sys::read_only::{ReadOnly, Storages};
use crate::sys::stream::Stream;
use crate::tree::Gather;

const READ_ONLY: &str = "it is a gathered copy of a sharded weight, so a write would be lost";

#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    Inference,
    Training(&'a Arc<Summation>),
}

pub(super) struct Gathering {
    device: AnyDevice,
    /// The units of each stage.
    stages: Vec<Vec<usize>>,
    _read_only: ReadOnly,
    storages: Storages,
    state: Mutex<State>,
}

struct State {
    units: Vec<Unit>,
    /// For inference and for training.
    scripts: [Vec<Step>; 2],
    run: Option<Run>,
}

impl Gathering {
    pub fn new(units: Vec<Unit>, stages: &[Vec<usize>], device: AnyDevice) -> Result<Self> {
        let storages = Arc::new(units::storages(&units)?);
        let _read_only = ReadOnly::new(Arc::clone(&storages), READ_ONLY);
        let state = Mutex::new(State { units, scripts: Default::default(), run: None });
        Ok(Self { device, stages: stages.into(), _read_only, storages, state })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.locked()
    }

    pub fn scripts(&self) -> u64 {
        vote::hash(&self.state().scripts)
    }

    /// Starts a call. `streams` are the caller's.
    pub fn open(&self, call: Option<&Arc<Call>>, purpose: Purpose<'_>, streams: &[Stream]) {
        let state = &mut *self.state();
        if call.is_some_and(|call| !call.same_scripts) {
            state.scripts = Default::default();
        }
        let summation = match purpose {
            Purpose::Inference => None,
            Purpose::Training(summation) => Some(Arc::clone(summation)),
        };
        let script = state.scripts[usize::from(summation.is_some())].clone();
        let (call, streams) =
            (call.filter(|call| call.channels.within.is_some()).cloned(), streams.into());
        state.run = Some(Run::new(call, summation, streams, script));
    }

    /// Runs `work` for the call under way. With several ranks, its failure ends the call on all.
    fn with_run<T>(&self, work: impl FnOnce(&mut Active<'_>) -> Result<T>) -> Result<T> {
        let State { units, run: Some(run), .. } = &mut *self.state() else {
            return Err(Error::new(
                ErrorKind::Invalid,
                "a sharded stage runs only in its runner's closure",
            ));
        };
        let (call, streams) = (run.call.clone(), run.streams.clone());
        let active = &mut Active { units, run, device: self.device };
        let work = || with_versions(|| recording(false, || work(active)));
        on_streams(call.as_deref(), (self.device, &streams), work)
    }

    /// Gathers the weights that are used outside the stages, for the rest of the call.
    pub fn hold_outside(&self) -> Result<()> {
        self.with_run(|active| {
            active.hold(if active.units[OUTSIDE].is_empty() { &[] } else { &[OUTSIDE] })
        })
    }

    /// Takes the script's next steps, as far as they are due.
    pub fn go_on(&self) -> Result<()> {
        self.with_run(|active| active.go_on())
    }

    /// Ends the call, once this replica has, and empties all units.
    pub fn close(&self) -> Result<()> {
        let learnt = self.with_run(|active| active.finish());
        let state = &mut *self.state();
        let trains = state.run.take().is_some_and(|run| run.summation.is_some());
        let emptied = state.units.iter().try_for_each(Unit::empty);
        state.scripts[usize::from(trains)] = learnt?;
        emptied
    }

    /// What the stage at `position` calls to have its weights, if any are sharded.
    pub fn for_stage(self: &Arc<Self>, position: usize) -> Option<Arc<dyn Gather>> {
        let is_sharded = !self.stages[position].is_empty();
        is_sharded.then(|| Arc::new(ForStage(Arc::clone(self), position)) as _)
    }
}

struct ForStage(Arc<Gathering>, usize);

impl Gather for ForStage {
    fn hold(&self) -> Result<Hook> {
        let Self(gathering, position) = self;
        // The backward pass of a stage that has called this one goes on afterwards, and needs its own weights.
        let held = gathering.with_run(|active| {
            let Run { held, depths, needs, .. } = active.run;
            depths.push(held.len());
            let needs = needs.entry(*position).or_default();
            needs.extend(held.iter().chain(&gathering.stages[*position]));
            let wanted = Vec::from_iter(needs.iter().copied());
            active.hold(&wanted).map(|()| wanted)
        })?;
        let gathering = Arc::clone(gathering);
        Ok(Box::new(move || {
            gathering.with_run(|active| {
                let before = active.run.held.len();
                active.hold(&held).map(|()| active.run.held.truncate(before))
            })
        }))
    }

    fn release(&self) {
        if let Some(Run { held, depths, .. }) = &mut self.0.state().run {
            held.truncate(depths.pop().unwrap_or(held.len()));
        }
    }

    fn empties(&self, storage: Id) -> bool {
        self.0.storages.contains(&storage)
    }
}

impl fmt::Debug for ForStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("sharded")
    }
}
