//! A device that is known only at run time.

use std::{fmt, str::FromStr};

use crate::error::{Error, ErrorKind, Result};

/// A device chosen at run time. Tensors on it are checked against each other when they meet.
///
/// It parses and prints in PyTorch's spelling; parsing ignores letter case and spaces.
///
/// ```
/// use typetorch::AnyDevice;
///
/// assert_eq!(" CUDA:1 ".parse::<AnyDevice>()?, AnyDevice::Cuda(1));
/// assert_eq!(AnyDevice::Cpu(0).to_string(), "cpu");
/// # Ok::<(), typetorch::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum AnyDevice {
    /// A logical CPU device; see [`CpuN`](crate::CpuN).
    Cpu(usize),
    /// A CUDA or ROCm card.
    Cuda(usize),
    /// Apple's GPU.
    Mps,
}

impl Error {
    /// The two devices that disagree. Where one was expected, that comes first.
    pub fn devices(&self) -> Option<[AnyDevice; 2]> {
        self.data().copied()
    }

    pub(crate) fn between(first: AnyDevice, second: AnyDevice, message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Device, message).with_data([first, second])
    }
}

impl AnyDevice {
    /// The highest device index. libtorch keeps an index in a signed byte, and wraps larger ones.
    pub const MAX_INDEX: usize = i8::MAX as usize;

    /// Whether this is one of the logical CPU devices.
    pub const fn is_cpu(self) -> bool {
        matches!(self, Self::Cpu(_))
    }

    /// The index of a CUDA or ROCm card.
    pub(crate) const fn card(self) -> Option<usize> {
        if let Self::Cuda(index) = self { Some(index) } else { None }
    }

    /// Refuses an index that libtorch would wrap around.
    pub(crate) fn check_index(self) -> Result<Self> {
        match self {
            Self::Cpu(index) | Self::Cuda(index) if index > Self::MAX_INDEX => Err(Error::new(
                ErrorKind::Unavailable,
                format!("the index of {self} is out of range: the highest is {}", Self::MAX_INDEX),
            )),
            _ => Ok(self),
        }
    }
}

impl Default for AnyDevice {
    fn default() -> Self {
        Self::Cpu(0)
    }
}

impl fmt::Display for AnyDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu(0) => f.pad("cpu"),
            Self::Cpu(index) => f.pad(&format!("cpu:{index}")),
            Self::Cuda(index) => f.pad(&format!("cuda:{index}")),
            Self::Mps => f.pad("mps"),
        }
    }
}

impl FromStr for AnyDevice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |why: &str| {
            Error::new(ErrorKind::Unavailable, format!("{text:?} is not a device: {why}"))
        };
        let (kind, index) = text.split_once(':').unwrap_or((text, "0"));
        let index = index.trim().parse().map_err(|_| {
            refuse(&format!("its index is not a number in the range 0 to {}", Self::MAX_INDEX))
        });
        match kind.trim().to_ascii_lowercase().as_str() {
            "cpu" => Self::Cpu(index?).check_index(),
            "cuda" => Self::Cuda(index?).check_index(),
            "mps" if index? == 0 => Ok(Self::Mps),
            "mps" => Err(refuse("there is only one MPS device, so write `mps`")),
            _ => Err(refuse("write `cpu`, `cpu:N`, `cuda`, `cuda:N` or `mps`")),
        }
    }
}

/// Every logical CPU device becomes tch's one CPU.
impl From<AnyDevice> for tch::Device {
    fn from(device: AnyDevice) -> Self {
        match device {
            AnyDevice::Cpu(_) => Self::Cpu,
            AnyDevice::Cuda(index) => Self::Cuda(index),
            AnyDevice::Mps => Self::Mps,
        }
    }
}

impl TryFrom<tch::Device> for AnyDevice {
    type Error = Error;

    fn try_from(device: tch::Device) -> Result<Self> {
        match device {
            tch::Device::Cpu => Ok(Self::Cpu(0)),
            tch::Device::Cuda(index) => Self::Cuda(index).check_index(),
            tch::Device::Mps => Ok(Self::Mps),
            other => Err(Error::new(
                ErrorKind::Unavailable,
                format!("typetorch supports CPU, CUDA and MPS devices, not {other:?}"),
            )),
        }
    }
}
