//! A set of addresses, as runs that do not touch.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

pub(super) struct Ranges {
    ends: BTreeMap<usize, usize>,
    /// Each run's length and start.
    by_length: BTreeSet<(usize, usize)>,
    pub total: usize,
}

impl Ranges {
    pub const fn new() -> Self {
        Self { ends: BTreeMap::new(), by_length: BTreeSet::new(), total: 0 }
    }

    fn add(&mut self, run: Range<usize>) {
        if !run.is_empty() {
            self.ends.insert(run.start, run.end);
            self.by_length.insert((run.len(), run.start));
            self.total += run.len();
        }
    }

    /// Takes out the last run that overlaps or touches `range`.
    fn take_beside(&mut self, range: &Range<usize>) -> Option<Range<usize>> {
        let (&start, &end) =
            self.ends.range(..=range.end).next_back().filter(|run| *run.1 >= range.start)?;
        self.ends.remove(&start);
        self.by_length.remove(&(end - start, start));
        self.total -= end - start;
        Some(start..end)
    }

    pub fn insert(&mut self, mut range: Range<usize>) {
        while let Some(run) = self.take_beside(&range) {
            range = range.start.min(run.start)..range.end.max(run.end);
        }
        self.add(range);
    }

    pub fn remove(&mut self, range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        let (mut before, mut after) = (range.start, range.end);
        while let Some(run) = self.take_beside(&range) {
            (before, after) = (before.min(run.start), after.max(run.end));
        }
        self.add(before..range.start);
        self.add(range.end..after);
    }

    /// The run that has `address`.
    pub fn around(&self, address: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.ends.range(..=address).next_back()?;
        (address < end).then_some(start..end)
    }

    /// The shortest run of at least `len` addresses.
    pub fn shortest(&self, len: usize) -> Option<Range<usize>> {
        self.by_length.range((len, 0)..).next().map(|&(len, start)| start..start + len)
    }

    /// All runs, from the longest.
    pub fn longest_first(&self) -> impl Iterator<Item = Range<usize>> {
        self.by_length.iter().rev().map(|&(len, start)| start..start + len)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn it_is_a_set_of_addresses(changes in prop::collection::vec((any::<bool>(), 0..60usize, 0..12usize), 0..30)) {
            let (mut ranges, mut set) = (Ranges::new(), [false; 80]);
            for (inserts, start, len) in changes {
                if inserts { ranges.insert(start..start + len) } else { ranges.remove(start..start + len) }
                set[start..start + len].fill(inserts);
                prop_assert!((0..80).all(|address| ranges.around(address).is_some() == set[address]));
                let mut lengths = Vec::from_iter(set.split(|has| !has).map(<[_]>::len).filter(|&len| len > 0));
                lengths.sort_by(|a, b| b.cmp(a));
                prop_assert_eq!(ranges.total, lengths.iter().sum::<usize>());
                prop_assert!(ranges.longest_first().map(|run| run.len()).eq(lengths));
            }
        }
    }
}
