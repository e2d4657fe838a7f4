//! What each device holds, given the place of each stage.

use super::Place;
use super::budgets::Room;
use super::survey::{Survey, Weight};
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result, printable};
use crate::parameters::size;

#[derive(Clone)]
pub(super) struct Layout {
    pub places: Vec<Place>,
    /// A card fetches the next stage's weights while it runs one.
    pub overlaps: bool,
}

/// The most that one device holds, in bytes.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub weights: u64,
    /// Their gradients and the optimizer's state.
    pub training: u64,
    /// Working copies of stages' weights.
    pub copies: u64,
    /// The stage that has the largest of those.
    largest: Option<usize>,
    pub activations: u64,
}

impl Usage {
    pub fn total(self) -> u64 {
        [self.training, self.copies, self.activations]
            .into_iter()
            .fold(self.weights, u64::saturating_add)
    }
}

impl Layout {
    pub fn runs_on(&self, stage: usize, room: &Room) -> AnyDevice {
        if let Place::On(device) = self.places[stage] { device } else { room.runner() }
    }

    /// The device that has `weight`, or `None` for the file.
    pub fn keeps(&self, weight: &Weight, room: &Room) -> Option<AnyDevice> {
        let Some(stage) = weight.owner.filter(|_| weight.fixed.is_none()) else {
            return weight.fixed.or(Some(room.home()));
        };
        match self.places[stage] {
            Place::File if weight.may_rest_in_file() => None,
            Place::File | Place::Host if weight.rests => Some(room.host_device()),
            _ => Some(self.runs_on(stage, room)),
        }
    }

    pub fn usage(&self, device: AnyDevice, budget: u64, survey: &Survey, room: &Room) -> Usage {
        let mut usage = Usage::default();
        for weight in survey.weights.iter().filter(|&x| self.keeps(x, room) == Some(device)) {
            usage.weights += weight.bytes;
            usage.training += weight.training_bytes;
        }
        let (mut runs, mut kept, mut previous, mut most) = (0_u64, 0, (0, 0), 0);
        for (index, stage) in survey.stages.iter().enumerate() {
            if self.runs_on(index, room) != device {
                continue;
            }
            let weights = stage.weights.iter().map(|&weight| &survey.weights[weight]);
            let away =
                weights.filter(|&x| x.fixed.is_none() && self.keeps(x, room) != Some(device));
            let (mut fetched, mut gradients) = (0, 0);
            for weight in away {
                fetched += weight.bytes;
                // A gradient, and the scratch memory through which it leaves.
                gradients += if weight.training_bytes > 0 { 2 * weight.bytes } else { 0 };
            }
            let mut own = fetched.max(stage.cast_bytes);
            if survey.trains && fetched == 0 && !stage.choices.recompute {
                kept += std::mem::take(&mut own);
            }
            let overlaps = self.overlaps && device.card().is_some() && fetched > 0;
            let (beside, its_gradients) = if overlaps { previous } else { (0, 0) };
            usage.copies = usage.copies.max(own + beside + gradients.max(its_gradients));
            if own > most {
                (most, usage.largest) = (own, Some(index));
            }
            previous = if fetched > 0 { (own, gradients) } else { previous };
            runs += 1;
        }
        usage.copies += kept;
        if runs > 0 || device == room.home() {
            usage.activations =
                room.reserve(budget).saturating_add(runs.saturating_mul(room.per_stage));
        }
        usage
    }

    /// Fails if a device would hold more than its budget.
    pub fn expect_within(&self, survey: &Survey, room: &Room) -> Result<()> {
        let usages = room.all().map(|(x, budget)| (x, budget, self.usage(x, budget, survey, room)));
        let mut over = usages.filter(|(_, budget, usage)| usage.total() > *budget);
        let Some((device, budget, usage)) = over.next() else { return Ok(()) };

        let here = survey.weights.iter().filter(|&x| self.keeps(x, room) == Some(device));
        let heaviest = here.max_by_key(|weight| weight.bytes + weight.training_bytes);
        let why = heaviest.map_or(String::new(), |weight| {
            let reason = match (weight.owner.map(|stage| self.places[stage]), weight.needs_memory) {
                (None, _) => "is in no `Stage`".into(),
                (Some(Place::File), Some(reason)) if weight.rests => {
                    format!("{reason}, and so cannot rest in a file")
                }
                (Some(Place::File), _) => "is no parameter, and so stays with its stage".into(),
                _ => "is in a stage that is pinned, or tied to what is".into(),
            };
            format!("; the largest, `{}`, {reason}", weight.path)
        });
        let largest = usage.largest.map_or("", |stage| &survey.stages[stage].name);
        let parts = [
            (usage.weights, format!("weights{why}")),
            (usage.training, "their gradients and optimizer state".into()),
            (usage.copies, format!("running stages, of which `{largest}` is the largest")),
            (usage.activations, "activations and caches".into()),
        ];
        let [short, budget] = [usage.total() - budget, budget].map(size);
        let mut message =
            format!("the model does not fit: {device} needs {short} more than its {budget}");
        for (bytes, what) in parts.into_iter().filter(|part| part.0 > 0) {
            message += &format!("\n  {} for {}", size(bytes), printable(&what));
        }
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }
}
