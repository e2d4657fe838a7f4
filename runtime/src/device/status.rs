//! What libtorch's answers about a back end mean, and what to do about them.

use std::fmt;

use super::Backend;

/// Why a back end cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// This libtorch has no GPU back end at all.
    CpuOnlyBuild,
    /// This libtorch was built for other hardware.
    OtherBuild,
    /// The back end's library is in libtorch's folder, but the program has not loaded it.
    NotLoaded,
    /// The driver is absent, or too old for this libtorch.
    NoDriver,
    /// `CUDA_VISIBLE_DEVICES`, or its ROCm counterpart, hides every card.
    Hidden,
    /// The library and the driver find no device.
    NoDevice,
    /// A device is there, but a trial computation on it fails.
    Broken,
    /// tch has no name for this back end's devices.
    Unaddressable,
}

/// A back end's state in this process. `Display` gives its devices, or the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackendStatus {
    pub(crate) backend: Backend,
    pub(crate) loaded: bool,
    pub(crate) devices: usize,
    /// The library in libtorch's folder that holds this back end.
    pub(crate) library: Option<&'static str>,
    /// Whether libtorch has a GPU back end, this or another.
    pub(crate) gpu_build: bool,
    /// What libtorch said on being made to start the back end or to compute on it.
    pub(crate) failure: Option<String>,
    /// The variable that restricts which cards are visible, and its value.
    pub(crate) visible: Option<(&'static str, String)>,
}

impl BackendStatus {
    /// A back end of which a CPU-only libtorch knows nothing.
    pub(crate) fn absent(backend: Backend) -> Self {
        let (library, failure, visible) = (None, None, None);
        Self { backend, loaded: false, devices: 0, library, gpu_build: false, failure, visible }
    }

    /// The back end that this describes.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Whether the back end's library is in this process.
    pub fn is_loaded(&self) -> bool {
        self.loaded
    }

    /// Whether tensors can be put on it.
    pub fn is_functional(&self) -> bool {
        self.cause().is_none()
    }

    /// How many devices libtorch sees. The CPU counts as one.
    pub fn device_count(&self) -> usize {
        self.devices
    }

    /// Why it is not functional.
    pub fn cause(&self) -> Option<Cause> {
        let blames_driver = self.failure.as_ref().is_some_and(|failure| failure.contains("driver"));
        Some(match self {
            _ if self.backend.device(0).is_none() => Cause::Unaddressable,
            Self { loaded: false, library: Some(_), .. } => Cause::NotLoaded,
            Self { loaded: false, gpu_build: true, .. } => Cause::OtherBuild,
            Self { loaded: false, .. } => Cause::CpuOnlyBuild,
            Self { devices: 0, .. } if blames_driver => Cause::NoDriver,
            Self { devices: 0, visible: Some(_), .. } => Cause::Hidden,
            Self { devices: 0, .. } => Cause::NoDevice,
            Self { failure: Some(_), .. } => Cause::Broken,
            _ => return None,
        })
    }

    /// Why there is no device `index`, if there is none.
    pub(crate) fn refuse(&self, index: usize) -> Option<String> {
        if !self.is_functional() {
            return Some(self.to_string());
        }
        (self.backend != Backend::Cpu && index >= self.devices)
            .then(|| format!("libtorch sees {self}; choose an index below {}", self.devices))
    }

    fn explain(&self, cause: Cause) -> String {
        let (name, build) = (self.backend, self.backend.required_build());
        match cause {
            Cause::CpuOnlyBuild => {
                format!("this libtorch is a CPU-only build; set LIBTORCH to {build} and rebuild")
            }
            Cause::OtherBuild => {
                format!("this libtorch has no {name} support; set LIBTORCH to {build} and rebuild")
            }
            Cause::NotLoaded => format!(
                "{} is in libtorch's folder but is not loaded; \
                 rebuild the program with LIBTORCH set to the libtorch that it runs with",
                self.library.unwrap_or_default()
            ),
            Cause::NoDriver => format!(
                "no usable {name} driver was found; install or update the card's driver, \
                 and in a container pass the card in"
            ),
            Cause::Hidden => "every card is hidden; unset the variable or list a card".into(),
            Cause::NoDevice => {
                format!("no {name} device was found; check that this machine or container has one")
            }
            Cause::Broken => "a trial computation failed; check that the card has free memory \
                              and that this libtorch supports its model"
                .into(),
            Cause::Unaddressable => {
                format!("tch cannot address {name} devices; choose another back end")
            }
        }
    }
}

impl fmt::Display for BackendStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cause() {
            Some(cause) => f.write_str(&self.explain(cause))?,
            None if self.devices == 1 => write!(f, "1 {} device", self.backend)?,
            None => write!(f, "{} {} devices", self.devices, self.backend)?,
        }
        if let Some((variable, value)) = &self.visible {
            write!(f, " ({variable} is set to {value:?})")?;
        }
        if let Some(failure) = &self.failure {
            // The rest of such a message is general advice on debugging.
            let first = failure.lines().next().and_then(|line| line.split(". ").next());
            write!(f, " (libtorch: {})", first.unwrap_or_default())?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_of_a_missing_gpu_is_told_apart() {
        let absent = || BackendStatus::absent(Backend::Cuda);
        let failing = |failure: &str| BackendStatus {
            loaded: true,
            failure: Some(failure.into()),
            ..absent()
        };
        let no_driver = || failing("Found no NVIDIA driver on your system. Please check");
        let no_card = || failing("No CUDA GPUs are available");
        let visible = || Some(("CUDA_VISIBLE_DEVICES", String::new()));
        let library = Some("libtorch_cuda.so");
        let cases = [
            (absent(), Cause::CpuOnlyBuild, "CPU-only"),
            (BackendStatus { gpu_build: true, ..absent() }, Cause::OtherBuild, "a CUDA build"),
            (BackendStatus { library, ..absent() }, Cause::NotLoaded, "libtorch_cuda.so"),
            (no_driver(), Cause::NoDriver, "(libtorch: Found no NVIDIA driver on your system)"),
            (failing("The NVIDIA driver on your system is too old"), Cause::NoDriver, "too old"),
            (BackendStatus { visible: visible(), ..no_driver() }, Cause::NoDriver, "CUDA_VISIBLE"),
            (BackendStatus { visible: visible(), ..no_card() }, Cause::Hidden, "CUDA_VISIBLE"),
            (no_card(), Cause::NoDevice, "no CUDA device"),
            (BackendStatus { devices: 1, ..failing("no kernel") }, Cause::Broken, "no kernel"),
            (BackendStatus::absent(Backend::Xla), Cause::Unaddressable, "tch cannot address XLA"),
        ];
        for (status, cause, words) in cases {
            assert_eq!(status.cause(), Some(cause));
            assert!(status.to_string().contains(words), "{status}");
        }
    }
}
