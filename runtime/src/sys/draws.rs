//! Makes the same random draws twice, whatever other threads draw from the host meanwhile.

use super::generator::{self, Reseeded};
use crate::device::AnyDevice;
use crate::error::Result;

type States = Vec<(AnyDevice, tch::Tensor)>;

/// Where the generators were when some work began.
pub(crate) struct Draws {
    /// Those that the work had to itself: the host's, and the cards' if its thread had its own.
    own: States,
    /// The cards' default ones.
    shared: States,
}

impl Draws {
    /// Runs `work` on the host and `cards`. It draws what it would anyway.
    pub fn record<T>(cards: &[AnyDevice], work: impl FnOnce() -> T) -> Result<(Self, T)> {
        let own = cards.iter().filter(|_| generator::owns_cards()).chain(&[AnyDevice::Cpu(0)]);
        let own = own.map(|&device| Ok((device, generator::state(device)?)));
        let shared = cards.iter().map(|&card| Ok((card, generator::shared_state(card)?)));
        let draws =
            Self { own: own.collect::<Result<_>>()?, shared: shared.collect::<Result<_>>()? };
        let (result, after) = draws.on_own(work)?;
        for ((device, before), after) in draws.own.iter().zip(after) {
            if !after.f_equal(before)? {
                generator::set_state(*device, &after)?;
            }
        }
        Ok((draws, result))
    }

    /// Runs `work` with the same draws, and leaves every generator where it was.
    pub fn replay<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let rewound = self.shared.iter().map(|(card, state)| Reseeded::at(*card, state));
        let _rewound = rewound.collect::<Result<Vec<_>>>()?;
        Ok(self.on_own(work)?.0)
    }

    /// Also returns where the generators in `own` end.
    fn on_own<T>(&self, work: impl FnOnce() -> T) -> Result<(T, Vec<tch::Tensor>)> {
        generator::with_own_on(self.own.len() > 1, 0, || {
            self.own.iter().try_for_each(|(device, state)| generator::set_state(*device, state))?;
            let result = work();
            let after = self.own.iter().map(|(device, _)| generator::state(*device));
            Ok((result, after.collect::<Result<_>>()?))
        })?
    }
}
