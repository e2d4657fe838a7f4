//! The kinds of hardware that libtorch can drive.

use std::{fmt, str::FromStr};

use super::AnyDevice;
use crate::error::{Error, ErrorKind, Result};

/// A kind of device. [`status`](Self::status) says whether this process can use it.
///
/// It parses from its [`name`](Self::name) in any letter case, from `hip` and `xpu`, and from
/// MLDataDevices' `AMDGPU` and `Metal`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// The CPU, with all its logical devices.
    Cpu,
    /// NVIDIA cards.
    Cuda,
    /// AMD cards, which libtorch addresses as `cuda:N`.
    Rocm,
    /// Apple's GPU.
    Mps,
    /// Intel cards, through oneAPI. tch cannot address them.
    Xpu,
    /// TPUs and other XLA devices. tch cannot address them.
    Xla,
}

impl Backend {
    /// Every back end: the CPU, then the others in the order in which selection tries them.
    pub const ALL: [Self; 6] = [Self::Cpu, Self::Cuda, Self::Rocm, Self::Mps, Self::Xpu, Self::Xla];

    /// The name that its maker uses.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Cpu => "CPU",
            Self::Cuda => "CUDA",
            Self::Rocm => "ROCm",
            Self::Mps => "MPS",
            Self::Xpu => "oneAPI",
            Self::Xla => "XLA",
        }
    }

    /// The build of libtorch that has this back end, as a phrase.
    pub const fn required_build(self) -> &'static str {
        match self {
            Self::Cpu => "any build of libtorch",
            Self::Cuda => "a CUDA build of libtorch",
            Self::Rocm => "a ROCm build of libtorch",
            Self::Mps => "the macOS build of libtorch for Apple silicon",
            Self::Xpu => "an XPU build of libtorch",
            Self::Xla => "libtorch with the PyTorch/XLA extension",
        }
    }

    /// This back end's device `index`, present or not. `None` if tch cannot address the back end.
    pub(crate) fn device(self, index: usize) -> Option<AnyDevice> {
        match self {
            Self::Cpu => Some(AnyDevice::Cpu(index)),
            Self::Cuda | Self::Rocm => Some(AnyDevice::Cuda(index)),
            Self::Mps => Some(AnyDevice::Mps),
            Self::Xpu | Self::Xla => None,
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let names = Self::ALL.map(|backend| (backend.name(), backend));
        let others =
            [("hip", Self::Rocm), ("amdgpu", Self::Rocm), ("metal", Self::Mps), ("xpu", Self::Xpu)];
        let mut names = names.into_iter().chain(others);
        match names.find(|(name, _)| name.eq_ignore_ascii_case(text.trim())) {
            Some((_, backend)) => Ok(backend),
            None => Err(Error::new(
                ErrorKind::Unavailable,
                format!("{text:?} is not a back end: write `cpu`, `cuda`, `rocm` or `mps`"),
            )),
        }
    }
}
