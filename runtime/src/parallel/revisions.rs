//! Which of the model's tensors have been written, by their own version counters.

use super::layout::Layout;
use crate::error::Result;
use crate::sys::inspect::inspect;

/// For each leaf, a number that grows whenever the leaf may have changed.
pub(super) struct Revisions {
    pub numbers: Vec<u64>,
    /// The numbers when the ranks last agreed. Empty before they ever have.
    agreed: Vec<u64>,
    versions: Vec<u32>,
    /// It has a gradient to be stepped on, and no write has shown since. libtorch's own SGD, which
    /// tch offers, writes through `data()`, and no counter shows that.
    awaiting_step: Vec<bool>,
}

impl Revisions {
    pub fn of(layout: &Layout) -> Result<Self> {
        let versions = layout.entries.iter().map(|entry| Ok(inspect(&entry.tensor)?.version));
        let (count, versions) = (layout.entries.len(), versions.collect::<Result<_>>()?);
        let awaiting_step = vec![false; count];
        Ok(Self { numbers: vec![0; count], agreed: Vec::new(), versions, awaiting_step })
    }

    pub fn update(&mut self, layout: &Layout) -> Result<()> {
        for (position, entry) in layout.entries.iter().enumerate() {
            let meta = inspect(&entry.tensor)?;
            let writes = meta.version.wrapping_sub(self.versions[position]);
            let awaiting = &mut self.awaiting_step[position];
            self.numbers[position] += u64::from(writes.max(u32::from(*awaiting || meta.inference)));
            *awaiting &= writes == 0 && meta.has_gradient;
            self.versions[position] = meta.version;
        }
        Ok(())
    }

    pub fn set_agreed(&mut self) {
        self.agreed.clone_from(&self.numbers);
    }

    pub fn since_agreed(&self, position: usize) -> u64 {
        self.agreed.get(position).map_or(1, |agreed| self.numbers[position] - agreed)
    }

    pub fn await_step(&mut self, position: usize) {
        self.awaiting_step[position] = true;
    }

    /// The version that a leaf had at the last update.
    pub fn version(&self, position: usize) -> u32 {
        self.versions[position]
    }
}
