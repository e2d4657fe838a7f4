//! When a replica gathers each unit of a sharded model, and with ranks when it sends each bucket to its owner.
//!
//! Ranks must make those exchanges in one order, though each runs the stages that its own rows need, or none.
//! So all follow a script: the exchanges of the last call of the kind. That also tells which unit comes next.
//! A rank that needs anything else first takes part in the rest of the script. Then the ranks meet, in
//! rounds, to say what each needs, until none needs more. With no script, the rounds make one.

use std::{collections::BTreeSet, sync::Arc};

use rustc_hash::FxHashMap;

use crate::device::AnyDevice;
use crate::error::Result;
use crate::parallel::units::{Arriving, Unit};
use crate::parallel::{call::Call, summation::Summation};
use crate::sys::stream::Stream;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Step {
    Gather(usize),
    Send(usize),
}

/// What lasts for one call.
#[derive(Default)]
pub(super) struct Run {
    pub call: Option<Arc<Call>>,
    pub summation: Option<Arc<Summation>>,
    pub streams: Vec<Stream>,
    script: Vec<Step>,
    /// How many of its steps have been taken.
    taken: usize,
    /// Those that the rounds have added.
    added: Vec<Step>,
    /// The script has gathered a unit that this replica did not use.
    wasted: bool,
    /// The units of the stages that are running, each as often as it is held.
    pub held: Vec<usize>,
    /// For each of those stages, how many were held before it.
    pub depths: Vec<usize>,
    /// The units of each stage that has run, with those of any stages that called it.
    pub needs: FxHashMap<usize, BTreeSet<usize>>,
    here: Vec<usize>,
    arriving: Vec<(usize, Arriving)>,
}

impl Run {
    pub fn new(
        call: Option<Arc<Call>>,
        summation: Option<Arc<Summation>>,
        streams: Vec<Stream>,
        script: Vec<Step>,
    ) -> Self {
        Self { call, summation, streams, script, ..Self::default() }
    }
}

/// A run, with what it acts on.
pub(super) struct Active<'a> {
    pub units: &'a [Unit],
    pub run: &'a mut Run,
    pub device: AnyDevice,
}

impl Active<'_> {
    /// Has `wanted` here, until they are no longer held and others are wanted.
    pub fn hold(&mut self, wanted: &[usize]) -> Result<()> {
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

    pub fn go_on(&mut self) -> Result<()> {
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
    pub fn finish(&mut self) -> Result<Vec<Step>> {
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
