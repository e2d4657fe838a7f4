//! Selection, as a pure function of a preference and a probe's answers.

use super::preference::{Preference, VARIABLE};
use crate::device::{AnyDevice, Backend, BackendStatus, Cause};
use crate::error::Result;
use crate::sys;

/// Where selection gets its answers.
pub(super) trait Probe {
    fn status(&self, backend: Backend) -> BackendStatus;

    /// Computes on `device`. That claims memory there, so ask only about a real candidate.
    fn try_out(&self, device: AnyDevice) -> Result<()>;

    /// This process's number among those of its job on this machine, if a launcher gave it one.
    fn local_rank(&self) -> Option<usize>;

    /// The back end's device `index`. With none, a rank's own device, or else the first that works.
    /// The error is the status that says why not.
    fn find(&self, backend: Backend, index: Option<usize>) -> Result<AnyDevice, BackendStatus> {
        let mut status = self.status(backend);
        if status.refuse(index.unwrap_or(0)).is_some() {
            return Err(status);
        }
        let own = self.local_rank().filter(|_| backend != Backend::Cpu);
        let index = index.or(own.map(|rank| rank % status.devices));
        let candidates = index.map_or(0..status.devices, |index| index..index + 1);
        for device in candidates.filter_map(|index| backend.device(index)) {
            match self.try_out(device) {
                Ok(()) => return Ok(device),
                Err(error) => status.failure = Some(error.to_string()),
            }
        }
        Err(status)
    }
}

/// The libtorch in this process.
pub(super) struct Libtorch;

impl Probe for Libtorch {
    fn status(&self, backend: Backend) -> BackendStatus {
        sys::backend::status(backend).clone()
    }

    fn try_out(&self, device: AnyDevice) -> Result<()> {
        if device.is_cpu() { Ok(()) } else { sys::backend::try_out(device) }
    }

    fn local_rank(&self) -> Option<usize> {
        std::env::var("LOCAL_RANK").ok()?.trim().parse().ok()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Choice {
    pub device: AnyDevice,
    /// Why the preference was not followed.
    pub refused: Option<String>,
    /// Why the choice fell back to the CPU.
    pub no_gpu: Option<String>,
    /// Each back end tried, and what came of it.
    pub trail: Vec<String>,
}

pub(super) fn choose(preference: Result<Option<Preference>>, probe: &impl Probe) -> Choice {
    let mut choice = Choice::default();
    match preference {
        Ok(None) => {}
        Ok(Some(preference @ Preference { mut backend, index })) => {
            // `cuda:N` is also the name of a ROCm build's cards.
            if backend == Backend::Cuda && probe.status(Backend::Rocm).loaded {
                backend = Backend::Rocm;
            }
            let Err(status) = choice.attempt(backend, index, probe) else { return choice };
            let why = status.refuse(index.unwrap_or(0)).unwrap_or_default();
            choice.refused =
                Some(format!("the preferred device `{preference}` is unusable: {why}"));
        }
        Err(error) => choice.refused = Some(format!("{VARIABLE} is not understood: {error}")),
    }

    let mut passed_over = Vec::new();
    for backend in Backend::ALL.into_iter().filter(|&backend| backend != Backend::Cpu) {
        match choice.attempt(backend, None, probe) {
            Ok(()) => return choice,
            Err(status) => passed_over.push(status),
        }
    }
    choice.no_gpu = Some(format!("no GPU is usable: {}", nearest(&passed_over)));
    choice
}

impl Choice {
    fn attempt(
        &mut self,
        backend: Backend,
        index: Option<usize>,
        probe: &impl Probe,
    ) -> Result<(), BackendStatus> {
        let found = probe.find(backend, index);
        self.trail.push(match &found {
            Ok(device) => format!("{backend}: chose {device}"),
            Err(status) => {
                let why = status.refuse(index.unwrap_or(0)).unwrap_or_default();
                format!("{backend}: passed over, because {why}")
            }
        });
        self.device = found?;
        Ok(())
    }
}

/// The back end that came closest to working, which is the one that the user meant to have.
fn nearest(statuses: &[BackendStatus]) -> &BackendStatus {
    let built = |status: &&BackendStatus| status.loaded || status.library.is_some();
    let addressable = |status: &&BackendStatus| status.cause() != Some(Cause::Unaddressable);
    let mut built = statuses.iter().filter(built);
    built.clone().find(addressable).or(built.next()).unwrap_or(&statuses[0])
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::error::{Error, ErrorKind};

    /// A machine with some loaded back ends, each with a number of devices.
    #[derive(Default)]
    struct Machine {
        loaded: Vec<(Backend, usize)>,
        broken: Vec<AnyDevice>,
        tried: RefCell<Vec<AnyDevice>>,
        local_rank: Option<usize>,
    }

    impl Machine {
        fn with(backend: Backend, devices: usize) -> Self {
            Self { loaded: vec![(Backend::Cpu, 1), (backend, devices)], ..Self::default() }
        }

        fn choose(&self, setting: &str) -> Choice {
            choose(Preference::from_setting(setting), self)
        }
    }

    impl Probe for Machine {
        fn status(&self, backend: Backend) -> BackendStatus {
            let found = self.loaded.iter().find(|loaded| loaded.0 == backend);
            BackendStatus {
                loaded: found.is_some(),
                devices: found.map_or(0, |found| found.1),
                gpu_build: self.loaded.iter().any(|loaded| loaded.0 != Backend::Cpu),
                ..BackendStatus::absent(backend)
            }
        }

        fn try_out(&self, device: AnyDevice) -> Result<()> {
            self.tried.borrow_mut().push(device);
            if self.broken.contains(&device) {
                return Err(Error::new(ErrorKind::Torch, "no kernel image"));
            }
            Ok(())
        }

        fn local_rank(&self) -> Option<usize> {
            self.local_rank
        }
    }

    #[test]
    fn a_rank_tries_only_its_own_card_unless_it_prefers_another() {
        for (rank, setting, card) in [(1, "", 1), (1, "cuda", 1), (4, "", 0), (1, "cuda:3", 3)] {
            let machine = Machine { local_rank: Some(rank), ..Machine::with(Backend::Cuda, 4) };
            assert_eq!(machine.choose(setting).device, AnyDevice::Cuda(card));
            assert_eq!(*machine.tried.borrow(), [AnyDevice::Cuda(card)]);
        }
    }

    #[test]
    fn a_usable_preference_or_the_first_gpu_is_taken_silently() {
        for (backend, setting, expected) in [
            (Backend::Cuda, "", AnyDevice::Cuda(0)),
            (Backend::Cuda, "cuda:1", AnyDevice::Cuda(1)),
            (Backend::Cuda, "cpu", AnyDevice::Cpu(0)),
            (Backend::Cpu, "cpu:5", AnyDevice::Cpu(5)),
            (Backend::Rocm, "", AnyDevice::Cuda(0)),
            (Backend::Rocm, "rocm:1", AnyDevice::Cuda(1)),
            (Backend::Rocm, "cuda:1", AnyDevice::Cuda(1)),
            (Backend::Mps, "", AnyDevice::Mps),
        ] {
            let machine = Machine::with(backend, 2);
            let Choice { device, refused, no_gpu, .. } = machine.choose(setting);
            assert_eq!((device, refused, no_gpu), (expected, None, None));
            assert_eq!(*machine.tried.borrow(), [expected], "no other card is touched");
        }
    }

    #[test]
    fn an_unusable_preference_is_explained_and_the_first_gpu_taken() {
        let machine =
            Machine { broken: vec![AnyDevice::Cuda(1)], ..Machine::with(Backend::Cuda, 2) };
        for (setting, words) in [
            ("gpu", "TYPETORCH_DEVICE is not understood"),
            ("mps:1", "makes no sense for MPS"),
            ("rocm", "a ROCm build"),
            ("xla", "tch cannot address XLA"),
            ("cuda:2", "sees 2 CUDA devices"),
            ("cuda:1", "no kernel image"),
        ] {
            let Choice { device, refused, no_gpu, .. } = machine.choose(setting);
            assert_eq!((device, no_gpu), (AnyDevice::Cuda(0), None));
            assert!(refused.as_ref().unwrap().contains(words), "{refused:?}");
        }
    }

    #[test]
    fn a_broken_card_is_passed_over_for_the_next() {
        let machine =
            Machine { broken: vec![AnyDevice::Cuda(0)], ..Machine::with(Backend::Cuda, 2) };
        assert_eq!(machine.choose("cuda").device, AnyDevice::Cuda(1));
    }

    #[test]
    fn a_fall_back_to_the_cpu_blames_the_back_end_that_was_built() {
        let broken = vec![AnyDevice::Cuda(0)];
        for (machine, words) in [
            (Machine::with(Backend::Cpu, 1), "CPU-only"),
            (Machine::with(Backend::Rocm, 0), "no ROCm device"),
            (Machine::with(Backend::Xpu, 1), "tch cannot address oneAPI"),
            (Machine { broken, ..Machine::with(Backend::Cuda, 1) }, "no kernel image"),
        ] {
            let Choice { device, refused, no_gpu, trail } = machine.choose("");
            assert_eq!((device, refused), (AnyDevice::Cpu(0), None));
            assert!(no_gpu.as_ref().unwrap().contains(words), "{no_gpu:?}");
            assert_eq!(trail.iter().filter(|line| line.contains("passed over")).count(), 5);
        }
    }
}
