//! Chooses the place of each stage.

use super::Place;
use super::budgets::Room;
use super::survey::Survey;
use super::usage::Layout;
use crate::error::Result;
use crate::transfer::Sets;

/// Stages that are placed as one, since they share a large weight.
#[derive(Clone, Default)]
struct Unit {
    stages: Vec<usize>,
    /// What they take on the device that has them.
    bytes: u64,
    /// The part of that which could rest in the file.
    file_bytes: u64,
}

pub(super) fn assign(survey: &Survey, room: &Room, pins: &[Option<Place>]) -> Result<Layout> {
    let (places, units) = units(survey, room, pins);
    let attempt = |overlaps| {
        let layout = fill(Layout { places: places.clone(), overlaps }, &units, survey, room);
        layout.expect_within(survey, room).map(|()| layout)
    };
    attempt(true).or_else(|_| attempt(false))
}

/// The places of the stages that have no choice, and the other stages.
fn units(survey: &Survey, room: &Room, pins: &[Option<Place>]) -> (Vec<Place>, Vec<Unit>) {
    // One more member stands for the tensors that are in no stage.
    let loose = pins.len();
    let mut sets = Sets::new(loose + 1);
    for (index, stage) in survey.stages.iter().enumerate() {
        let weights = stage.weights.iter().map(|&weight| &survey.weights[weight]);
        // A small part of a stage is better fetched for each call.
        let least = weights.clone().map(|weight| weight.bytes).sum::<u64>() / 8;
        weights
            .filter(|weight| weight.bytes >= least)
            .for_each(|weight| sets.merge(index, weight.owner.unwrap_or(loose)));
    }
    let mut forced = vec![None; loose + 1];
    forced[sets.find(loose)] = Some(Place::On(room.home()));
    for (stage, &pin) in pins.iter().enumerate() {
        let set = sets.find(stage);
        forced[set] = forced[set].or(pin);
    }
    let (mut places, mut units) = (Vec::new(), vec![Unit::default(); loose + 1]);
    for (stage, pin) in pins.iter().enumerate() {
        let (set, info) = (sets.find(stage), &survey.stages[stage]);
        places.push(pin.or(forced[set]).unwrap_or(Place::File));
        if forced[set].is_none() {
            let kept = if survey.trains && !info.choices.recompute { info.cast_bytes } else { 0 };
            units[set].stages.push(stage);
            units[set].bytes = units[set].bytes.saturating_add(room.per_stage).saturating_add(kept);
        }
    }
    for (weight, stage) in survey.weights.iter().filter_map(|x| Some((x, x.owner?))) {
        let unit = &mut units[sets.find(stage)];
        unit.bytes = unit.bytes.saturating_add(weight.bytes + weight.training_bytes);
        unit.file_bytes += if weight.may_rest_in_file() { weight.bytes } else { 0 };
    }
    units.retain(|unit| !unit.stages.is_empty());
    units.sort_by_key(|unit| unit.stages[0]);
    (places, units)
}

/// Fills the devices to their budgets. Then, as long as one has too little room for all else that it must hold,
/// it gets that much less.
fn fill(mut layout: Layout, units: &[Unit], survey: &Survey, room: &Room) -> Layout {
    let (budgets, cards) = (Vec::from_iter(room.all()), room.devices.len());
    let mut limits = Vec::from_iter(budgets.iter().map(|pair| pair.1));
    loop {
        let (mut given, mut current) = (vec![0_u64; limits.len()], 0);
        for unit in units {
            let has_room = |x: usize, bytes| given[x].saturating_add(bytes) <= limits[x];
            let mut place = Place::File;
            if let Some(next) = (current..cards).find(|&x| limits[x] > 0 && has_room(x, unit.bytes))
            {
                (place, current) = (Place::On(budgets[next].0), next);
                given[next] += unit.bytes;
            } else if room.host.is_some() && limits[cards] > 0 && has_room(cards, unit.file_bytes) {
                place = Place::Host;
                given[cards] += unit.file_bytes;
            }
            unit.stages.iter().for_each(|&stage| layout.places[stage] = place);
        }
        let excess = |(x, &(device, budget)): (usize, &(_, u64))| {
            let excess = layout.usage(device, budget, survey, room).total().saturating_sub(budget);
            (excess > 0 && limits[x] > 0).then_some((x, excess))
        };
        match budgets.iter().enumerate().find_map(excess) {
            Some((x, excess)) => limits[x] = given[x].saturating_sub(excess),
            None => return layout,
        }
    }
}
