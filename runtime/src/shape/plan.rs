//! Where each axis of a reshaped tensor gets its length, as far as the types say.

use super::AxisSpec;
use super::check::{equal, fixed_elements, has_free_axis};

/// The most axes that a shape's type has.
const RANK: usize = 6;

/// The source of one axis's length.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    /// Its type.
    Fixed(i64),
    /// The old shape's axis at this position.
    Kept(usize),
    /// Whatever fits; or, where every length would, this axis of the old shape.
    Fits(Option<usize>),
    /// Nothing.
    Unknown,
}

/// An [`Origin`] for each axis of the new shape.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    origins: [Origin; RANK],
    rank: usize,
    /// Sizes with which libtorch needs no look at the old shape, with -1 for the axis that fits.
    settled: Option<[i64; RANK]>,
}

impl Plan {
    /// A named run-time axis keeps the length that it has in `from`. Of the other run-time axes,
    /// the last takes what fits, and those before it take the lengths of `from`'s others, in order.
    pub const fn new(from: Option<&[AxisSpec]>, to: &[AxisSpec]) -> Self {
        let old = if let Some(axes) = from { axes } else { &[] };
        let (mut origins, mut taken) = ([Origin::Unknown; RANK], [false; RANK]);
        let (mut sizes, mut run_time, mut open) = ([-1; RANK], 0, 0);
        let mut i = 0;
        while i < to.len() {
            if let Some(size) = to[i].size {
                sizes[i] = if size > i64::MAX as usize { i64::MAX } else { size as i64 };
                origins[i] = Origin::Fixed(sizes[i]);
            } else if to[i].name.is_some()
                && let Some(position) = take(old, &mut taken, to[i].name)
            {
                (origins[i], run_time) = (Origin::Kept(position), run_time + 1);
            } else {
                (open, run_time) = (open + 1, run_time + 1);
            }
            i += 1;
        }

        // A lone kept axis is also what fits, if the two shapes have the same other elements.
        let fixed = fixed_elements(to);
        let fits = open == 1 || (!has_free_axis(old, to) && fixed == fixed_elements(old));
        let is_settled = run_time == 0 || (run_time == 1 && fixed != 0 && fits);

        i = 0;
        while i < to.len() {
            if let Origin::Unknown = origins[i] {
                open -= 1;
                origins[i] = match take(old, &mut taken, None) {
                    spare if open == 0 => Origin::Fits(spare),
                    Some(position) => Origin::Kept(position),
                    None => Origin::Unknown,
                };
            }
            i += 1;
        }
        Self { origins, rank: to.len(), settled: if is_settled { Some(sizes) } else { None } }
    }

    #[inline]
    pub fn origins(&self) -> &[Origin] {
        &self.origins[..self.rank]
    }

    #[inline]
    pub fn settled(&self) -> Option<&[i64]> {
        self.settled.as_ref().map(|sizes| &sizes[..self.rank])
    }
}

/// Takes the first run-time axis that is left in `axes`, of this `name` if one is given.
const fn take(axes: &[AxisSpec], taken: &mut [bool; RANK], name: Option<&str>) -> Option<usize> {
    let mut i = 0;
    while i < axes.len() {
        let suits = match (name, axes[i].name) {
            (Some(wanted), Some(own)) => equal(wanted.as_bytes(), own.as_bytes()),
            (wanted, _) => wanted.is_none(),
        };
        if suits && axes[i].size.is_none() && !taken[i] {
            taken[i] = true;
            return Some(i);
        }
        i += 1;
    }
    None
}
