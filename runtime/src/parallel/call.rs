//! One call of the runner in a job of several ranks, which ends in the same way on all of them.
//!
//! A rank whose closure fails still takes part in the exchanges, with zeros. One that cannot even do that
//! leaves them, and recalls the others.

use std::sync::{Arc, OnceLock};

use super::channel::Channels;
use super::control::Arrival;
use super::layout::Layout;
use super::link::Link;
use super::watch::Verdict;
use super::{World, agreement, vote};
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::stream::{self, Stream};

pub(super) struct Call {
    meeting: Meeting,
    pub channels: Arc<Channels>,
    /// Whether the ranks began with the same [`Opening::scripts`].
    pub same_scripts: bool,
    ended: OnceLock<Error>,
}

/// What a rank brings to a call.
pub(super) struct Opening<'a> {
    pub name: &'static str,
    pub layout: &'a Layout,
    pub device: AnyDevice,
    /// It is a step whose exchanges follow from the layout alone.
    pub is_usual: bool,
    /// A hash of the order in which it expects a sharded model's exchanges.
    pub scripts: u64,
}

struct Meeting {
    world: World,
    link: Arc<Link>,
    name: &'static str,
    description: Arc<str>,
    layout: u64,
}

impl Meeting {
    /// Sums `values` over the ranks. It fails on all if one has a failure, or another call or layout.
    fn hold(&self, arrival: Arrival, outcome: Result<()>, values: &mut [f64]) -> Result<()> {
        let Self { world, name, .. } = self;
        let mut all = [&[f64::from(outcome.is_err())], &vote::of(self.layout)[..], values].concat();
        let has_left = world.meet(name, &mut all, arrival)?;
        if all[0] > 0.0 {
            world.fail_together(outcome)?;
        }
        if !vote::is_unanimous(&all[1..5], world.size()) {
            agreement::compare_layouts(&self.description, world)?;
        }
        values.copy_from_slice(&all[5..]);
        let message = "the ranks are in steps of different models";
        if has_left { Err(Error::new(ErrorKind::Replica, message)) } else { Ok(()) }
    }
}

impl Call {
    /// `None` for a process that is alone. `prepared` is whether this rank can take part.
    pub fn open(
        world: &World,
        opening: Opening<'_>,
        prepared: Result<()>,
    ) -> Result<Option<Arc<Self>>> {
        let Some(link) = world.link.clone() else { return prepared.map(|()| None) };
        let Opening { name, layout, device, is_usual, scripts } = opening;
        let (description, ranks) = (Arc::clone(&layout.description), layout.settings.ranks);
        let meeting =
            Meeting { world: world.clone(), link, name, description, layout: layout.hash };
        let link = &meeting.link;
        let suits = |channels: &Arc<Channels>| (channels.device, channels.ranks) == (device, ranks);
        let mut channels = link.agreed().channels.iter().find(|known| suits(known)).cloned();

        let mut same_scripts = true;
        let is_expected = is_usual && link.agreed().usual == Some(layout.hash);
        if !(is_expected && prepared.is_ok() && channels.is_some()) {
            let mut values = [&[f64::from(channels.is_none())], &vote::of(scripts)[..]].concat();
            meeting.hold(Arrival::AtStart, prepared, &mut values)?;
            same_scripts = vote::is_unanimous(&values[1..], world.size());
            channels = channels.filter(|_| values[0] == 0.0);
        }
        let channels = match channels {
            Some(channels) => channels,
            None => {
                link.agreed().channels.retain(|known| !suits(known));
                let channels = Arc::new(Channels::form(world, link, device, ranks)?);
                link.agreed().channels.push(Arc::clone(&channels));
                channels
            }
        };
        if is_usual {
            link.agreed().usual = Some(layout.hash);
        }
        Ok(Some(Arc::new(Self { meeting, channels, same_scripts, ended: OnceLock::new() })))
    }

    pub fn world(&self) -> &World {
        &self.meeting.world
    }

    /// Runs `exchanges`, unless the call has ended. Their failure ends it on all ranks.
    pub fn guard<T>(&self, exchanges: impl FnOnce() -> Result<T>) -> Result<T> {
        self.ended.get().cloned().map_or(Ok(()), Err)?;
        let outcome = exchanges().and_then(|value| self.meeting.link.watch.check().map(|()| value));
        outcome.map_err(|error| self.ended.get_or_init(|| self.leave(error)).clone())
    }

    fn leave(&self, error: Error) -> Error {
        let link = &self.meeting.link;
        let outcome = match link.watch.rest() {
            Some(Verdict::Lost(error)) => {
                link.abandon();
                return error;
            }
            Some(Verdict::Recalled) => Ok(()),
            None => Err(error),
        };
        self.meeting.hold(Arrival::Leaving, outcome, &mut []).expect_err("a rank has left")
    }

    /// Waits until all ranks have come to this point, and sums `values` over them. If any of the first
    /// is above 0, it sums `more` too.
    pub fn meet(&self, values: &mut [f64], more: &mut [f64]) -> Result<()> {
        self.guard(|| Ok(()))?;
        let met = self.meeting.hold(Arrival::InTurn, Ok(()), values);
        let met =
            met.and_then(|()| self.world().add_up(if values[0] > 0.0 { more } else { &mut [] }));
        met.map_err(|error| {
            self.meeting.link.abandon();
            self.ended.get_or_init(|| error).clone()
        })
    }

    /// Notes that all ranks have finished the call's exchanges. If those gave a result that `looks_wrong`, it
    /// may be from a rank on which NCCL was aborted.
    pub fn close(&self, looks_wrong: bool) -> Result<()> {
        let watch = &self.meeting.link.watch;
        looks_wrong.then(|| watch.look_for_recall());
        self.guard(|| Ok(()))?;
        watch.rest();
        watch.pass(watch.passed() + 1);
        Ok(())
    }
}

/// Runs `exchanges` on another thread's `streams`, and with several ranks under the `call`'s guard.
pub(super) fn on_streams<T>(
    call: Option<&Call>,
    (device, streams): (AnyDevice, &[Stream]),
    exchanges: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let exchanges = || stream::adopting(device, streams, exchanges)?;
    match call {
        Some(call) => call.guard(exchanges),
        None => exchanges(),
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.meeting.link.watch.rest();
    }
}
