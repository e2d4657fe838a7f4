//! Which devices libtorch can use, and how much memory they have.

use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};
use std::{env, sync::OnceLock};

use super::{RawDevice, Status, check};
use crate::device::{AnyDevice, Backend, BackendStatus};
use crate::error::{Error, ErrorKind, Result};

unsafe extern "C" {
    safe fn tt_libtorch_version() -> *const c_char;
    safe fn tt_libtorch_file() -> *const c_char;
    safe fn tt_backend_presence(device_type: i8, presence: &mut Presence) -> Status;
    safe fn tt_cuda_start() -> Status;
    safe fn tt_device_memory(device: RawDevice, memory: &mut DeviceMemory) -> Status;
    safe fn tt_empty_cache() -> Status;
}

/// Nothing calls libtorch's CUDA library directly: it registers itself as it is loaded. So the
/// linker would drop it, and every GPU would look absent. This reference to `at::cuda::warp_size`,
/// which PyTorch's own extension builder uses for the same purpose, keeps it.
#[cfg(libtorch_cuda)]
#[used]
static KEEP_CUDA_LINKED: unsafe extern "C" fn() -> i32 = {
    unsafe extern "C" {
        #[link_name = "_ZN2at4cuda9warp_sizeEv"]
        fn warp_size() -> i32;
    }
    warp_size
};

#[derive(Default)]
#[repr(C)]
struct Presence {
    loaded: bool,
    rocm: bool,
    devices: i64,
}
assert_layout!(Presence: 16, rocm: 1, devices: 8);

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[repr(C)]
pub struct DeviceMemory {
    /// What no process holds.
    pub free: u64,
    /// The size of the device's memory.
    pub total: u64,
    /// What this process's tensors use.
    pub allocated: u64,
    /// What this process holds: its tensors, and the blocks that libtorch caches for later ones.
    pub reserved: u64,
}
assert_layout!(DeviceMemory: 32, total: 8, reserved: 24);

/// Succeeds if tensors can be put on `device`; else says why not.
#[inline]
pub(crate) fn require(device: AnyDevice) -> Result<()> {
    let (backend, index) = match device.check_index()? {
        AnyDevice::Cpu(_) => return Ok(()),
        AnyDevice::Cuda(index) => (cuda_flavour(), index),
        AnyDevice::Mps => (Backend::Mps, 0),
    };
    match status(backend).refuse(index) {
        None => Ok(()),
        Some(why) => {
            Err(Error::new(ErrorKind::Unavailable, format!("{device} is not available: {why}")))
        }
    }
}

/// The back end that answers to `cuda:N`.
pub(crate) fn cuda_flavour() -> Backend {
    if status(Backend::Rocm).loaded { Backend::Rocm } else { Backend::Cuda }
}

/// What libtorch says about `backend` without computing on it. libtorch itself counts devices
/// only once in a process, so the answer is kept.
pub(crate) fn status(backend: Backend) -> &'static BackendStatus {
    static KNOWN: [OnceLock<BackendStatus>; Backend::ALL.len()] = [const { OnceLock::new() }; _];
    KNOWN[backend as usize].get_or_init(|| probe(backend))
}

fn probe(backend: Backend) -> BackendStatus {
    // The numbers are those of `c10::DeviceType`.
    let (device_type, variables): (i8, &[&str]) = match backend {
        Backend::Cpu => (RawDevice::CPU, &[]),
        Backend::Cuda => (RawDevice::CUDA, &["CUDA_VISIBLE_DEVICES"]),
        Backend::Rocm => (
            RawDevice::CUDA,
            &["HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"],
        ),
        Backend::Mps => (RawDevice::MPS, &[]),
        Backend::Xpu => (12, &[]),
        Backend::Xla => (9, &[]),
    };
    let mut status = BackendStatus::absent(backend);
    let mut presence = Presence::default();
    let mut asked = check(tt_backend_presence(device_type, &mut presence));
    status.library = installed_library(backend);
    status.gpu_build = cfg!(target_os = "macos")
        || Backend::ALL.into_iter().any(|other| installed_library(other).is_some());
    status.loaded = presence.loaded && presence.rocm == (backend == Backend::Rocm);
    if status.loaded {
        status.devices = presence.devices.max(0) as usize;
        if device_type == RawDevice::CUDA && status.devices == 0 {
            asked = asked.and_then(|()| check(tt_cuda_start()));
        }
        status.failure = asked.err().map(|error| error.to_string());
        status.visible = variables.iter().find_map(|&name| Some((name, env::var(name).ok()?)));
    }
    status
}

fn installed_library(backend: Backend) -> Option<&'static str> {
    let library = match backend {
        Backend::Cuda => "libtorch_cuda.so",
        Backend::Rocm => "libtorch_hip.so",
        Backend::Xpu => "libtorch_xpu.so",
        _ => return None,
    };
    libtorch_folder()?.join("lib").join(library).exists().then_some(library)
}

/// Runs a kernel on `device` and reads its result. This starts the driver's context there.
pub(crate) fn try_out(device: AnyDevice) -> Result<()> {
    let one = tch::Tensor::f_ones([1], (tch::Kind::Float, device.into()))?;
    one.f_add(&one)?.f_double_value(&[0])?;
    Ok(())
}

/// `None` for the CPU, whose memory libtorch does not track.
pub(crate) fn memory(device: AnyDevice) -> Result<Option<DeviceMemory>> {
    require(device)?;
    if device.is_cpu() {
        return Ok(None);
    }
    let mut memory = DeviceMemory::default();
    check(tt_device_memory(RawDevice::new(device)?, &mut memory))?;
    Ok(Some(memory))
}

/// Hands the memory that is kept for future tensors back to the system: typetorch's on the host, and
/// libtorch's on each GPU, so that other processes can have it. Live tensors are untouched.
pub fn empty_cache() -> Result<()> {
    super::pool::release_all();
    check(tt_empty_cache())
}

/// The version of the libtorch that the program was built against.
pub(crate) fn libtorch_version() -> String {
    // SAFETY: the bridge returns a string literal.
    unsafe { CStr::from_ptr(tt_libtorch_version()) }.to_string_lossy().into_owned()
}

/// The folder, as `LIBTORCH` would name it, from which libtorch was loaded.
pub(crate) fn libtorch_folder() -> Option<PathBuf> {
    let file = tt_libtorch_file();
    if file.is_null() {
        return None;
    }
    // SAFETY: the loader keeps the name that `dladdr` gives for as long as the library is loaded.
    let file = unsafe { CStr::from_ptr(file) }.to_str().ok()?;
    Some(Path::new(file).parent()?.canonicalize().ok()?.parent()?.to_owned())
}
