//! When a replica gathers each unit of a sharded model, and with ranks when it sends each bucket to its owner.
//!
//! Ranks must make those exchanges in one order, though each runs the stages that its own rows need, or none.
//! So all follow a script: the exchanges of the last call of the kind. That also tells which unit comes next.
//! A rank that needs anything else first takes part in the rest of the script. Then the ranks meet, in
//! rounds, to say what each needs, until none needs more. With no script, the rounds make one.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::call::Call;
use super::division::OUTSIDE;
use super::summation::Summation;
use super::units::{self, Arriving, Unit};
use super::vote;
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::autograd::{recording, with_versions};
use crate::sys::inspect::Id;
use crate::sys::read_only::{ReadOnly, Storages};
use crate::sys::stream::{self, Stream};
use crate::tree::{Gather, Regather};

const READ_ONLY: &str = "it is a gathered copy of a sharded weight, so a write would be lost";

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Step {
    Gather(usize),
    Send(usize),
}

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

/// What lasts for one call.
struct Run {
    call: Option<Arc<Call>>,
    summation: Option<Arc<Summation>>,
    streams: Vec<Stream>,
    script: Vec<Step>,
    /// How many of its steps have been taken.
    taken: usize,
    /// Those that the rounds have added.
    added: Vec<Step>,
    /// The script has gathered a unit that this replica did not use.
    wasted: bool,
    /// The units of the stages that are running, each as often as it is held.
    held: Vec<usize>,
    here: Vec<usize>,
    arriving: Vec<(usize, Arriving)>,
}

impl Gathering {
    pub fn new(units: Vec<Unit>, stages: &[Vec<usize>], device: AnyDevice) -> Result<Self> {
        let storages = Arc::new(units::storages(&units)?);
        let _read_only = ReadOnly::new(Arc::clone(&storages), READ_ONLY);
        let state = Mutex::new(State { units, scripts: Default::default(), run: None });
        Ok(Self { device, stages: stages.into(), _read_only, storages, state })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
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
        let (taken, added, wasted, held, here, arriving) = Default::default();
        state.run = Some(Run {
            call,
            summation,
            streams,
            script,
            taken,
            added,
            wasted,
            held,
            here,
            arriving,
        });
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
        let work = || stream::adopting(self.device, &streams, work)?;
        match call {
            Some(call) => call.guard(work),
            None => work(),
        }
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

struct Active<'a> {
    units: &'a [Unit],
    run: &'a mut Run,
    device: AnyDevice,
}

impl Active<'_> {
    /// Has `wanted` here, until they are no longer held and others are wanted.
    fn hold(&mut self, wanted: &[usize]) -> Result<()> {
        let Run { held, here, .. } = self.run;
        held.extend(wanted);
        here.extract_if(.., |unit| !held.contains(unit))
            .try_for_each(|unit| self.units[unit].empty())?;
        for &unit in wanted {
            if !self.is_present(unit) {
                self.obtain(unit)?;
            }
        }
        let Run { here, arriving, .. } = self.run;
        for (unit, arriving) in arriving.extract_if(.., |(unit, _)| wanted.contains(unit)) {
            here.push(unit);
            self.units[unit].fill(arriving)?;
        }
        self.go_on()
    }

    fn is_present(&self, unit: usize) -> bool {
        self.run.here.contains(&unit) || self.run.arriving.iter().any(|(other, _)| *other == unit)
    }

    /// Has `unit` on its way, at whatever cost.
    fn obtain(&mut self, unit: usize) -> Result<()> {
        self.drop_unwanted()?;
        while !self.is_present(unit) {
            if !self.take_next(false)? {
                self.round(Some(unit))?;
            }
        }
        Ok(())
    }

    /// Drops what was gathered ahead for a stage that has not come.
    fn drop_unwanted(&mut self) -> Result<()> {
        let Run { held, arriving, wasted, .. } = self.run;
        arriving.extract_if(.., |(unit, _)| !held.contains(unit)).try_for_each(|(_, arriving)| {
            *wasted = true;
            arriving.finish().map(drop)
        })
    }

    fn go_on(&mut self) -> Result<()> {
        let is_due = |run: &Run| match run.script.get(run.taken) {
            Some(Step::Gather(_)) => run.arriving.is_empty(),
            Some(&Step::Send(bucket)) => {
                run.summation.as_ref().is_some_and(|all| all.is_summed(bucket))
            }
            None => false,
        };
        while is_due(self.run) {
            self.take_next(true)?;
        }
        Ok(())
    }

    /// Takes the script's next step, if it has one. That may be `ahead` of the stage that wants it.
    fn take_next(&mut self, ahead: bool) -> Result<bool> {
        let Some(&step) = self.run.script.get(self.run.taken) else { return Ok(false) };
        self.run.taken += 1;
        self.take(step, ahead).map(|()| true)
    }

    fn take(&mut self, step: Step, ahead: bool) -> Result<()> {
        let unit = match step {
            Step::Send(bucket) => {
                return self.run.summation.iter().try_for_each(|all| all.send_to_owner(bucket));
            }
            Step::Gather(unit) => unit,
        };
        let is_wanted = !self.is_present(unit) && (ahead || self.run.held.contains(&unit));
        self.run.wasted |= !is_wanted;
        let channel = self.run.call.as_ref().and_then(|call| call.channels.within.as_ref());
        if is_wanted {
            self.run.arriving.push((unit, self.units[unit].start(channel, self.device)?));
        } else if channel.is_some() {
            self.units[unit].start(channel, self.device)?.finish()?;
        }
        Ok(())
    }

    /// Takes the steps that any rank asks for: this one for a `unit`, and for the buckets that it has.
    /// If none does, returns whether the script was wasteful for all.
    fn round(&mut self, unit: Option<usize>) -> Result<Option<bool>> {
        let (units, summation) = (self.units.len(), self.run.summation.as_ref());
        let mut asked = vec![0.0; units + summation.map_or(0, |all| all.buckets.all.len())];
        let unsent = summation.map(|all| all.unsent()).unwrap_or_default();
        unit.into_iter()
            .chain(unsent.iter().map(|bucket| units + bucket))
            .for_each(|at| asked[at] = 1.0);
        let mut ranks = [asked.contains(&1.0), !self.run.wasted].map(f64::from);
        self.run.call.iter().try_for_each(|call| call.meet(&mut ranks, &mut asked))?;
        let steps = (0..units).map(Step::Gather).chain((0..).map(Step::Send));
        for (step, _) in steps.zip(asked).filter(|&(_, ranks)| ranks > 0.0) {
            self.run.added.push(step);
            self.take(step, false)?;
        }
        Ok((ranks[0] == 0.0).then_some(ranks[1] == 0.0))
    }

    /// Serves the other ranks until all have finished. Returns the script for the next call.
    fn finish(&mut self) -> Result<Vec<Step>> {
        self.run.held.clear();
        self.drop_unwanted()?;
        while self.take_next(false)? {}
        let is_wasteful = loop {
            if let Some(is_wasteful) = self.round(None)? {
                break is_wasteful;
            }
        };
        let (script, added) =
            (std::mem::take(&mut self.run.script), std::mem::take(&mut self.run.added));
        Ok(match (script.is_empty(), added.is_empty() && !is_wasteful) {
            (true, _) => added,
            (false, true) => script,
            (false, false) => Vec::new(),
        })
    }
}

struct ForStage(Arc<Gathering>, usize);

impl Gather for ForStage {
    fn hold(&self) -> Result<Regather> {
        let Self(gathering, position) = self;
        let held = gathering.with_run(|active| {
            active.hold(&gathering.stages[*position]).map(|()| active.run.held.clone())
        })?;
        // A stage that has called this one needs its own weights again too.
        let gathering = Arc::clone(gathering);
        Ok(Box::new(move || {
            gathering.with_run(|active| {
                let before = active.run.held.len();
                active.hold(&held).map(|()| active.run.held.truncate(before))
            })
        }))
    }

    fn release(&self) {
        if let Some(Run { held, .. }) = &mut self.0.state().run {
            held.truncate(held.len().saturating_sub(self.0.stages[self.1].len()));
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
