//! The geometry of views in one storage: which share elements, and how little memory holds them.

use std::ops::Range;

use crate::sys::inspect::{Dims, TensorMeta};

/// Where a view's elements are in its storage, counted in elements of `width` bytes.
#[derive(Clone, Debug)]
pub(super) struct View {
    pub offset: i64,
    pub sizes: Dims,
    pub strides: Dims,
    pub width: i64,
}

impl View {
    pub fn of(meta: &TensorMeta<'_>, width: usize) -> Self {
        Self {
            offset: meta.offset,
            sizes: meta.sizes().into(),
            strides: meta.strides().into(),
            width: width as i64,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.sizes.contains(&0)
    }

    /// The axes along which the address changes, as (stride, size), finest first.
    fn steps(&self) -> Vec<(i64, i64)> {
        let axes = self.strides.iter().copied().zip(self.sizes.iter().copied());
        let mut steps: Vec<_> = axes.filter(|&(stride, size)| stride > 0 && size > 1).collect();
        steps.sort_unstable();
        steps
    }

    /// From the first element to just past the last.
    pub fn extent(&self) -> Range<i64> {
        let reach: i64 = self.steps().iter().map(|(stride, size)| stride * (size - 1)).sum();
        self.offset..self.offset + if self.is_empty() { 0 } else { reach + 1 }
    }

    fn bytes(&self) -> Range<i64> {
        let extent = self.extent();
        extent.start * self.width..extent.end * self.width
    }

    /// Whether `expand` made an axis repeat one element.
    pub fn is_expanded(&self) -> bool {
        self.strides.iter().zip(&self.sizes).any(|(&stride, &size)| stride == 0 && size > 1)
    }

    /// Whether its axes interleave, as the sliding windows of `unfold` do.
    pub fn is_folded(&self) -> bool {
        let mut reach = 0;
        self.steps().into_iter().any(|(stride, size)| {
            let inside = stride <= reach;
            reach += stride * (size - 1);
            inside
        })
    }

    /// The unbroken runs of the view's bytes, each once however often the view repeats it.
    fn runs(&self) -> Vec<Range<i64>> {
        let mut runs = Vec::new();
        runs.push(self.offset * self.width..(self.offset + 1) * self.width);
        for (stride, size) in self.steps() {
            // The runs are those of `covered` positions along this axis, which doubles each time.
            let mut covered = 1;
            while covered < size {
                let more = covered.min(size - covered);
                let shift = more * stride * self.width;
                let shifted: Vec<_> =
                    runs.iter().map(|run| run.start + shift..run.end + shift).collect();
                runs.extend(shifted);
                runs.sort_by_key(|run| run.start);
                runs.dedup_by(|next, run| {
                    let joined = next.start <= run.end;
                    run.end = if joined { run.end.max(next.end) } else { run.end };
                    joined
                });
                covered += more;
            }
        }
        runs
    }
}

/// Where one axis of two views of one shape slides along another, alike in both, makes the two one
/// longer axis that meets each element once. Returns whether any did.
pub(super) fn merge_windows(views: &mut [View; 2]) -> bool {
    let rank = views[0].sizes.len();
    let sliding = |views: &[View; 2], along: usize, slides: usize| {
        let View { sizes, strides, .. } = &views[0];
        let step = strides[slides].checked_div(strides[along])?;
        let alike = views.iter().all(|view| view.strides[slides] == step * view.strides[along]);
        let overlapping = along != slides && sizes[slides] > 1 && (1..sizes[along]).contains(&step);
        (alike && overlapping).then_some((along, slides, step))
    };
    let mut merged = false;
    while let Some((along, slides, step)) =
        (0..rank * rank).find_map(|i| sliding(views, i / rank, i % rank))
    {
        for view in views.iter_mut() {
            view.sizes[along] += (view.sizes[slides] - 1) * step;
            view.sizes[slides] = 1;
        }
        merged = true;
    }
    merged
}

/// Sets of indices that merge.
pub(crate) struct Sets(Vec<usize>);

impl Sets {
    pub fn new(len: usize) -> Self {
        Self((0..len).collect())
    }

    pub fn find(&mut self, mut index: usize) -> usize {
        while self.0[index] != index {
            self.0[index] = self.0[self.0[index]];
            index = self.0[index];
        }
        index
    }

    pub fn merge(&mut self, a: usize, b: usize) {
        let (a, b) = (self.find(a), self.find(b));
        self.0[a.max(b)] = a.min(b);
    }
}

/// Calls `meet` on enough pairs of intersecting ranges to connect all that intersect.
pub(crate) fn sweep(mut ranges: Vec<(Range<i64>, usize)>, mut meet: impl FnMut(usize, usize)) {
    ranges.sort_unstable_by_key(|(range, _)| range.start);
    let (mut end, mut owner) = (i64::MIN, 0);
    for (range, index) in ranges {
        if range.start < end {
            meet(owner, index);
        }
        if range.end > end {
            (end, owner) = (range.end, index);
        }
    }
}

/// Enough pairs of views that share an element to connect all that do.
///
/// Two columns of a matrix span the same bytes and share none, so views whose spans meet are then
/// compared run by run.
pub(super) fn overlapping_pairs(views: &[View]) -> Vec<(usize, usize)> {
    let mut close = vec![false; views.len()];
    let spans = views.iter().map(View::bytes).zip(0..).filter(|(span, _)| !span.is_empty());
    sweep(spans.collect(), |a, b| (close[a], close[b]) = (true, true));

    let mut runs = Vec::new();
    for (index, view) in views.iter().enumerate().filter(|&(index, _)| close[index]) {
        runs.extend(view.runs().into_iter().map(|run| (run, index)));
    }
    let (mut sets, mut pairs) = (Sets::new(views.len()), Vec::new());
    sweep(runs, |a, b| {
        if sets.find(a) != sets.find(b) {
            sets.merge(a, b);
            pairs.push((a.min(b), a.max(b)));
        }
    });
    pairs
}

/// From the first byte of any view to just past the last.
pub(super) fn span(views: &[View]) -> Range<i64> {
    let spans = views.iter().filter(|view| !view.is_empty()).map(View::bytes);
    spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or(0..0)
}

/// Lays out views of one dtype, such as a few columns of a wide matrix, in less than half the
/// memory, with the same elements shared. Returns whether it could.
pub(super) fn squeeze(views: &mut Vec<View>) -> bool {
    let length = |views: &[View]| span(views).end - span(views).start;
    let mut squeezed = false;
    loop {
        let mut pitches: Vec<_> =
            views.iter().flat_map(View::steps).map(|(stride, _)| stride).collect();
        pitches.sort_unstable();
        pitches.dedup();
        let first = span(views).start / views[0].width;
        // A view has few axes, so the coarsest strides include the matrix's own.
        let grids = pitches.iter().rev().take(8).flat_map(|&pitch| [(pitch, 0), (pitch, first)]);
        let best = grids
            .filter_map(|(pitch, origin)| crop(views, pitch, origin))
            .min_by_key(|views| length(views));
        match best {
            Some(best) if 2 * length(&best) < length(views) => (*views, squeezed) = (best, true),
            _ => return squeezed,
        }
    }
}

/// Reads the storage from `origin` as rows of `pitch` elements, and drops the columns that no view
/// touches on either side. `None` if a view runs over the end of a row.
fn crop(views: &[View], pitch: i64, origin: i64) -> Option<Vec<View>> {
    let (mut left, mut right) = (pitch, 0);
    for view in views.iter().filter(|view| !view.is_empty()) {
        let start = (view.offset - origin) % pitch;
        let reach: i64 =
            view.steps().iter().map(|(stride, size)| stride % pitch * (size - 1)).sum();
        (left, right) = (left.min(start), right.max(start + reach + 1));
    }
    let shrink = |distance: i64| distance / pitch * (right - left) + distance % pitch;
    let cropped = |view: &View| View {
        offset: shrink(view.offset - origin) - left,
        strides: view.strides.iter().map(|&stride| shrink(stride)).collect(),
        ..view.clone()
    };
    (right <= pitch).then(|| views.iter().map(cropped).collect())
}
