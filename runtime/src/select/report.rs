//! What this process can run on, and why not.

use std::{fmt, path::PathBuf};

use super::choice::{Libtorch, Probe};
use super::current;
use crate::device::{AnyDevice, Backend, BackendStatus};
use crate::error::Result;
use crate::sys::backend::{self, DeviceMemory};
use crate::sys::{nccl, nccl_trial::Forming};

impl Backend {
    /// Whether this back end is loaded and functional, how many devices it has, or why it has none.
    ///
    /// It runs a trial computation, which starts the driver's context on the first card, or on a
    /// rank's own.
    pub fn status(self) -> BackendStatus {
        Libtorch.find(self, None).err().unwrap_or_else(|| Libtorch.status(self))
    }
}

impl AnyDevice {
    /// The kind of this device. In a ROCm build of libtorch, that of `cuda:N` is ROCm.
    pub fn backend(self) -> Backend {
        match self {
            Self::Cpu(_) => Backend::Cpu,
            Self::Cuda(_) => backend::cuda_flavour(),
            Self::Mps => Backend::Mps,
        }
    }

    /// A GPU's free and used memory. `None` for the CPU, whose memory libtorch does not track.
    pub fn memory(self) -> Result<Option<DeviceMemory>> {
        backend::memory(self)
    }
}

/// The state of libtorch and of every back end. Print it to learn why a GPU is not found.
///
/// ```
/// println!("{}", typetorch::DeviceReport::probe());
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceReport {
    /// The version of libtorch, such as `2.16.0`.
    pub version: String,
    /// The folder that libtorch was loaded from, if the loader says.
    pub folder: Option<PathBuf>,
    /// One entry for each of [`Backend::ALL`].
    pub backends: Vec<BackendStatus>,
    /// Every GPU that libtorch sees, with its memory or the failure to read it.
    pub gpus: Vec<(AnyDevice, Result<DeviceMemory>)>,
    /// If there is a card: the version of NCCL, once it has summed over all cards, or why it cannot be used.
    pub nccl: Option<Result<String>>,
    /// What [`select_device`](crate::select_device) gives.
    pub selected: AnyDevice,
    /// What [`select_device`](crate::select_device) warns of.
    pub warnings: Vec<String>,
}

impl DeviceReport {
    /// Asks libtorch. This starts the driver's context on every card, which takes memory there.
    pub fn probe() -> Self {
        let backends = Vec::from(Backend::ALL.map(Backend::status));
        let gpus: Vec<_> = backends
            .iter()
            .flat_map(|status| (0..status.devices).filter_map(|index| status.backend.device(index)))
            .filter_map(|device| Some((device, device.memory().transpose()?)))
            .collect();
        let cards = Vec::from_iter(gpus.iter().filter_map(|(device, _)| device.card()));
        let nccl = (!cards.is_empty()).then(|| Forming::among(&cards).and(nccl::version()));
        let choice = current::choice();
        Self {
            version: backend::libtorch_version(),
            folder: backend::libtorch_folder(),
            backends,
            gpus,
            nccl,
            selected: choice.device,
            warnings: choice.refused.into_iter().chain(choice.no_gpu).collect(),
        }
    }
}

impl fmt::Display for DeviceReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "libtorch {}", self.version)?;
        if let Some(folder) = &self.folder {
            write!(f, " in {}", folder.display())?;
        }
        writeln!(f, "\n\nback end  loaded  functional  devices")?;
        let word = |answer| if answer { "yes" } else { "no" };
        for status in &self.backends {
            let (loaded, functional) = (word(status.loaded), word(status.is_functional()));
            let (backend, devices) = (status.backend, status.devices);
            write!(f, "{backend:<8}  {loaded:<6}  {functional:<10}  {devices}")?;
            if !status.is_functional() || status.visible.is_some() {
                write!(f, "  {status}")?;
            }
            writeln!(f)?;
        }
        for (device, memory) in &self.gpus {
            match memory {
                Ok(memory) => write!(f, "\n{device}: {memory}")?,
                Err(error) => write!(f, "\n{device}: its memory cannot be read: {error}")?,
            }
        }
        match &self.nccl {
            Some(Ok(version)) => write!(f, "\nNCCL {version} works")?,
            Some(Err(error)) => write!(f, "\ncards exchange tensors by slower copies: {error}")?,
            None => {}
        }
        write!(f, "\nselected: {}", self.selected)?;
        self.warnings.iter().try_for_each(|warning| write!(f, "\n  {warning}"))
    }
}

impl fmt::Display for DeviceMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [free, total, allocated, reserved] =
            [self.free, self.total, self.allocated, self.reserved].map(|bytes| bytes >> 20);
        write!(
            f,
            "{free} of {total} MiB free; this process holds {reserved}, {allocated} in tensors"
        )
    }
}
