//! How much memory a plan may use on each device, and the places that the user has chosen.

use std::str::FromStr;

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::Place;
use super::survey::Survey;
use crate::device::{AnyDevice, Device};
use crate::error::{Error, ErrorKind, Result, printable};
use crate::select::select_device;
use crate::sys::backend;
use crate::tree::pattern::Pattern;

const HOST: AnyDevice = AnyDevice::Cpu(0);

/// The memory that a [`Plan`](super::Plan) may use on each device, in the order in which it fills them.
///
/// It parses from `auto`, or from a list such as `cuda:0=20GiB,cuda:1=20GiB,cpu=64GiB`. Beside a GPU, the CPU
/// runs no stage and only holds weights; if it is not listed, that is in the memory that is free.
///
/// ```
/// use typetorch::prelude::*;
///
/// let budgets: Budgets = "cuda:0 = 1.5 GB, cpu = 8gib".parse()?;
/// let budgets = budgets.pin("layers.0", Place::Host).reserve(200 << 20);
/// # Ok::<(), typetorch::Error>(())
/// ```
///
/// # Errors
/// Text that names no device, no size or one device twice.
#[derive(Clone, Debug, Default)]
#[must_use]
#[doc(alias("max_memory"))]
pub struct Budgets {
    devices: Vec<(AnyDevice, u64)>,
    pins: Vec<(Pattern, Place)>,
    reserve: Option<u64>,
    per_stage: u64,
}

/// Budgets as numbers, for one model.
#[derive(Clone)]
pub(super) struct Room {
    /// The devices that run stages, with their budgets. The first is the home.
    pub devices: Vec<(AnyDevice, u64)>,
    /// The budget of the host, if that runs none.
    pub host: Option<u64>,
    reserve: Option<u64>,
    pub per_stage: u64,
    trains: bool,
}

impl Budgets {
    /// The memory that is free when a plan is made: on every card, or with none on the selected device.
    #[doc(alias("auto"))]
    pub fn free() -> Self {
        Self::default()
    }

    /// Lets the plan use so many `bytes` on `device`, and only the devices that are given so.
    pub fn on(mut self, device: impl Device, bytes: u64) -> Self {
        match self.devices.iter_mut().find(|(known, _)| *known == device.to_any()) {
            Some((_, budget)) => *budget = bytes,
            None => self.devices.push((device.to_any(), bytes)),
        }
        self
    }

    /// Gives `place` to each stage that has a tensor at or below `pattern`. A later pin wins.
    pub fn pin(mut self, pattern: &str, place: Place) -> Self {
        self.pins.push((Pattern::new(pattern), place));
        self
    }

    /// Keeps so many `bytes` on each device for activations. By default that is a tenth of its budget, and a
    /// quarter in training.
    pub fn reserve(self, bytes: u64) -> Self {
        Self { reserve: Some(bytes), ..self }
    }

    /// Keeps so many `bytes` more for each stage that a device runs, as for its cache.
    pub fn reserve_per_stage(self, bytes: u64) -> Self {
        Self { per_stage: bytes, ..self }
    }

    pub(super) fn room(&self, survey: &Survey) -> Result<Room> {
        let mut devices = self.devices.clone();
        if devices.is_empty() {
            let first = select_device();
            let cards = 0..first.card().map_or(0, |_| backend::status(first.backend()).devices);
            let others = cards.map(AnyDevice::Cuda).filter(|&card| card != first);
            let free = [first].into_iter().chain(others).map(|x| Ok((x, free(x, survey)?)));
            devices = free.collect::<Result<_>>()?;
        }
        let mut host = None;
        if devices.iter().any(|(device, _)| !device.is_cpu()) {
            let given = devices.extract_if(.., |(device, _)| device.is_cpu()).map(|pair| pair.1);
            let given = given.reduce(u64::saturating_add);
            host = Some(given.map_or_else(|| free(HOST, survey).map(|all| all / 10 * 9), Ok)?);
        }
        let Self { reserve, per_stage, .. } = *self;
        Ok(Room { devices, host, reserve, per_stage, trains: survey.trains })
    }

    /// The place of each stage that is pinned.
    pub(super) fn pins(&self, survey: &Survey, room: &Room) -> Result<Vec<Option<Place>>> {
        let mut places = vec![None; survey.stages.len()];
        for (pattern, place) in &self.pins {
            let refuse = |why: String| {
                let message = printable(&format!("cannot pin `{pattern}`: {why}"));
                Err(Error::new(ErrorKind::Invalid, message))
            };
            if let Place::On(device) = place
                && room.devices.iter().all(|(known, _)| known != device)
            {
                return refuse(match device.is_cpu() && room.host.is_some() {
                    true => "beside a GPU the CPU runs no stage, so write `Place::Host`".into(),
                    false => format!("{device} has no budget"),
                });
            }
            let covers = |paths: &[String]| paths.iter().any(|path| pattern.covers(path));
            let pinned = survey.stages.iter().zip(&mut places).filter(|pair| covers(&pair.0.paths));
            if pinned.map(|(_, pin)| *pin = Some(*place)).count() > 0 {
                continue;
            }
            if !covers(&survey.loose_paths) {
                let paths = survey.stages.iter().flat_map(|stage| &stage.paths);
                return Err(pattern.unmatched("tensor of a stage", paths.map(String::as_str)));
            } else if *place != Place::On(room.home()) {
                let home = room.home();
                return refuse(format!("it is in no `Stage`, and so stays on {home}"));
            }
        }
        Ok(places)
    }
}

/// What the model could have on `device`: the memory that is free, and what it has there already.
fn free(device: AnyDevice, survey: &Survey) -> Result<u64> {
    let free = match backend::memory(device)? {
        Some(memory) => memory.free + memory.reserved.saturating_sub(memory.allocated),
        None => {
            let memory =
                RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
            let system = System::new_with_specifics(memory).map_err(|error| {
                let message =
                    format!("cannot tell how much memory is free ({error}): give `cpu` a budget");
                Error::new(ErrorKind::Unavailable, message)
            })?;
            let allowed = system.cgroup_limits().map(|x| x.total_memory.saturating_sub(x.rss));
            system.available_memory().min(allowed.unwrap_or(u64::MAX))
        }
    };
    let own = survey.weights.iter().filter(|weight| weight.now == Some(device));
    Ok(free + own.map(|weight| weight.bytes).sum::<u64>())
}

impl Room {
    pub fn home(&self) -> AnyDevice {
        self.devices[0].0
    }

    /// The device that runs the stages that rest elsewhere: the first with the largest budget.
    pub fn runner(&self) -> AnyDevice {
        self.devices.iter().rev().max_by_key(|pair| pair.1).expect("there is one").0
    }

    /// The device that has the weights that rest on the host.
    pub fn host_device(&self) -> AnyDevice {
        if self.host.is_some() { HOST } else { self.runner() }
    }

    /// Every device with its budget, the host last.
    pub fn all(&self) -> impl Iterator<Item = (AnyDevice, u64)> {
        self.devices.iter().copied().chain(self.host.map(|budget| (HOST, budget)))
    }

    /// What a device with this `budget` keeps for activations.
    pub fn reserve(&self, budget: u64) -> u64 {
        self.reserve.unwrap_or(budget / if self.trains { 4 } else { 10 })
    }
}

impl FromStr for Budgets {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut budgets = Self::free();
        if text.trim().eq_ignore_ascii_case("auto") {
            return Ok(budgets);
        }
        for item in text.trim().trim_end_matches(',').split(',').map(str::trim) {
            let refuse = |why: &str| {
                Error::new(ErrorKind::Invalid, format!("{item:?} is not a budget: {why}"))
            };
            let example = "write `auto`, or a list such as `cuda:0=20GiB,cpu=1.5GB`";
            let (device, size) = item.split_once('=').ok_or_else(|| refuse(example))?;
            let (device, size): (AnyDevice, _) = (device.parse()?, size.trim());
            let bytes = size.parse::<bytesize::ByteSize>().map_err(|_| refuse(example))?.as_u64();
            if size != "0" && !size.ends_with(char::is_alphabetic) {
                return Err(refuse("its size has no unit, such as `GiB`"));
            } else if budgets.devices.iter().any(|(known, _)| *known == device) {
                return Err(refuse("the device has one already"));
            }
            budgets = budgets.on(device, bytes);
        }
        Ok(budgets)
    }
}
