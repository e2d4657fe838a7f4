//! Where each axis of a reshaped tensor gets its length, or why the types do not say.
//!
//! A named axis that both shapes have is *kept*: it has the same length, and each element has the
//! same index along it. The kept axes cut both shapes into *groups*. A reshape only merges and
//! splits axes within a group, so each group has equally many elements on both sides.

use super::AxisSpec;
use super::length::saturate;
use super::spec::{count, fixed_elements, same_name};
use super::text::Text;

/// The most axes that a shape's type has.
pub(crate) const RANK: usize = 8;

/// The source of one axis's length.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    /// Its type.
    Fixed(i64),
    /// The caller.
    Given,
    /// The old shape's axis at this position.
    Kept(usize),
    /// Whatever fits its group.
    Fits,
}

/// The positions of a group's axes, from its first to the one after its last.
#[derive(Clone, Copy)]
pub(crate) struct Group {
    pub old: (usize, usize),
    pub new: (usize, usize),
}

/// Why a reshape has no one meaning.
#[derive(Clone, Copy)]
pub(crate) enum Refusal {
    /// This axis would change places with others.
    Moves(&'static str),
    /// This name is on a different number of axes in each shape.
    Repeated(&'static str),
    /// Neither of these two axes has a length.
    Open(AxisSpec, AxisSpec),
}

impl Refusal {
    /// Appends the cause and the fix to `text`.
    pub const fn explain(self, text: Text) -> Text {
        match self {
            Self::Moves(name) => text.text("axis `").text(name).text(
                "` would change places, which scrambles the elements: \
                 put the axes in order with `transpose` or `permute`, and reshape apart from that",
            ),
            Self::Repeated(name) => text
                .text("it is unclear which `")
                .text(name)
                .text("` is which: give each length, as in `to![")
                .text(name)
                .text(" = n, ..]`, or `relabel` an axis first"),
            Self::Open(first, second) => {
                let text = text.text("only one length can be worked out, and both `").axis(first);
                let text = text.text("` and `").axis(second).text("` lack one: write `");
                text.axis(first).text(" = n` in `to![..]`, or give every length to `reshape_sized`")
            }
        }
    }
}

/// An [`Origin`] for each axis of the new shape, and the groups.
#[derive(Clone, Copy)]
pub(crate) struct ReshapePlan {
    origins: [Origin; RANK],
    rank: usize,
    groups: [Group; RANK + 1],
    group_count: usize,
    /// For each named axis of the new shape, the position of that axis in the old one.
    namesakes: [Option<usize>; RANK],
    /// Sizes with which libtorch needs no look at the old shape, with -1 for the axis that fits.
    static_sizes: Option<[i64; RANK]>,
}

impl ReshapePlan {
    /// The bits of `given` mark the axes of `to` whose length the caller gives. An old shape of unknown
    /// rank is planned as one run-time axis.
    pub const fn new(
        from: Option<&[AxisSpec]>,
        to: &[AxisSpec],
        given: u32,
    ) -> Result<Self, Refusal> {
        let old = if let Some(axes) = from { axes } else { &[AxisSpec { size: None, name: None }] };
        let mut plan = Self {
            origins: [Origin::Fits; RANK],
            rank: to.len(),
            groups: [Group { old: (0, 0), new: (0, 0) }; RANK + 1],
            group_count: 0,
            namesakes: [None; RANK],
            static_sizes: None,
        };
        let (mut start, mut next_namesake, mut i) = ((0, 0), 0, 0);
        while i < to.len() {
            plan.origins[i] = match to[i].size {
                Some(size) => Origin::Fixed(saturate(size)),
                None if given >> i & 1 == 1 => Origin::Given,
                None => Origin::Fits,
            };
            let is_open = matches!(plan.origins[i], Origin::Fits);
            match (to[i].name, namesake(old, to, i)) {
                (Some(name), Some(position)) if position < next_namesake => {
                    return Err(Refusal::Moves(name));
                }
                (_, Some(position)) => {
                    (plan.namesakes[i], next_namesake) = (Some(position), position + 1);
                    if is_open {
                        plan.origins[i] = Origin::Kept(position);
                    }
                    if !matches!(plan.origins[i], Origin::Given) {
                        plan.push(Group { old: (start.0, position), new: (start.1, i) });
                        start = (position + 1, i + 1);
                    }
                }
                (Some(name), None) if is_open && count(old, name) > 0 => {
                    return Err(Refusal::Repeated(name));
                }
                _ => {}
            }
            i += 1;
        }
        plan.push(Group { old: (start.0, old.len()), new: (start.1, to.len()) });
        match plan.resolve(old, to, from.is_some()) {
            Ok(()) => Ok(plan),
            Err(refusal) => Err(refusal),
        }
    }

    const fn push(&mut self, group: Group) {
        self.groups[self.group_count] = group;
        self.group_count += 1;
    }

    /// Checks the groups as far as their types allow, and finds the settled sizes.
    const fn resolve(
        &mut self,
        old: &[AxisSpec],
        to: &[AxisSpec],
        ranked: bool,
    ) -> Result<(), Refusal> {
        // Groups whose sides the types do not show to be equal, and one whose sides look unequal.
        let (mut unproven, mut lopsided, mut ambiguous, mut g) = (0, None, None, 0);
        while g < self.group_count {
            let group = self.groups[g];
            let (before, after) = (part(old, group.old), part(to, group.new));
            if !(ranked && self.pair_up(group, before, after)) {
                unproven += 1;
                if is_fixed(before) && is_fixed(after) || is_unit(before) || is_unit(after) {
                    let neighbour = if g + 1 < self.group_count {
                        group.new.1
                    } else {
                        group.new.0.saturating_sub(1)
                    };
                    if lopsided.is_none() && self.group_count > 1 {
                        lopsided = to[neighbour].name;
                    }
                }
                let (mut open, mut i) = (None, group.new.0);
                while i < group.new.1 {
                    match (self.origins[i], open) {
                        (Origin::Fits, None) => open = Some(to[i]),
                        (Origin::Fits, Some(first)) if ambiguous.is_none() => {
                            ambiguous = Some(Refusal::Open(first, to[i]));
                        }
                        _ => {}
                    }
                    i += 1;
                }
            }
            g += 1;
        }
        // What one group gains, another must lose, past the kept axes between them.
        if let (Some(name), 2..) = (lopsided, unproven) {
            return Err(Refusal::Moves(name));
        }
        if let Some(refusal) = ambiguous {
            return Err(refusal);
        }

        let (mut sizes, mut run_time, mut allowed, mut i) = ([-1; RANK], 0, 1, 0);
        while i < to.len() {
            match self.origins[i] {
                Origin::Fixed(size) => sizes[i] = size,
                Origin::Fits => run_time += 1,
                Origin::Kept(_) => (run_time, allowed) = (run_time + 1, 0),
                Origin::Given => return Ok(()),
            }
            i += 1;
        }
        // libtorch compares only the totals, which says enough about one group at most.
        if run_time <= 1 && unproven <= allowed && fixed_elements(to) != 0 {
            self.static_sizes = Some(sizes);
        }
        Ok(())
    }

    /// Keeps the group's run-time axes, if both sides have the same `Dyn` axes with equally many
    /// fixed elements around each. Then the sides are sure to be equal.
    const fn pair_up(&mut self, group: Group, before: &[AxisSpec], after: &[AxisSpec]) -> bool {
        let (mut origins, mut i, mut j) = (self.origins, 0, 0);
        loop {
            let (end_i, end_j) = (next_run_time(before, i), next_run_time(after, j));
            let fixed = fixed_elements(part(before, (i, end_i)));
            if fixed != fixed_elements(part(after, (j, end_j))) {
                return false;
            }
            if end_i == before.len() && end_j == after.len() {
                self.origins = origins;
                return true;
            }
            if end_i == before.len()
                || end_j == after.len()
                || before[end_i].name.is_some()
                || after[end_j].name.is_some()
                || !matches!(origins[group.new.0 + end_j], Origin::Fits)
            {
                return false;
            }
            origins[group.new.0 + end_j] = Origin::Kept(group.old.0 + end_i);
            (i, j) = (end_i + 1, end_j + 1);
        }
    }

    #[inline]
    pub fn origins(&self) -> &[Origin] {
        &self.origins[..self.rank]
    }

    #[inline]
    pub fn groups(&self) -> &[Group] {
        &self.groups[..self.group_count]
    }

    #[inline]
    pub fn namesakes(&self) -> &[Option<usize>] {
        &self.namesakes[..self.rank]
    }

    #[inline]
    pub fn static_sizes(&self) -> Option<&[i64]> {
        self.static_sizes.as_ref().map(|sizes| &sizes[..self.rank])
    }
}

/// The position in `old` of the named axis `to[index]`. Where both shapes have the name equally
/// often, its axes correspond in order.
const fn namesake(old: &[AxisSpec], to: &[AxisSpec], index: usize) -> Option<usize> {
    let Some(name) = to[index].name else { return None };
    if count(old, name) != count(to, name) {
        return None;
    }
    let (earlier, mut i) = (count(part(to, (0, index)), name), 0);
    while !(same_name(old[i], to[index]) && count(part(old, (0, i)), name) == earlier) {
        i += 1;
    }
    // Two types in different modules may have one name.
    match (old[i].size, to[index].size) {
        (None, None) => Some(i),
        (Some(a), Some(b)) if a == b => Some(i),
        _ => None,
    }
}

const fn part(axes: &[AxisSpec], (start, end): (usize, usize)) -> &[AxisSpec] {
    axes.split_at(end).0.split_at(start).1
}

/// The first position from `start` on of a run-time axis, or else the number of axes.
const fn next_run_time(axes: &[AxisSpec], mut start: usize) -> usize {
    while start < axes.len() && axes[start].size.is_some() {
        start += 1;
    }
    start
}

const fn is_fixed(axes: &[AxisSpec]) -> bool {
    next_run_time(axes, 0) == axes.len()
}

/// Whether the axes surely have one element.
const fn is_unit(axes: &[AxisSpec]) -> bool {
    is_fixed(axes) && fixed_elements(axes) == 1
}
