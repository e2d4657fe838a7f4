//! The Rust half of the C++ bridge, and all of the crate's `unsafe` code.
//!
//! Everything that this module exports is safe to call. It reads sizes from libtorch, never from
//! a type, and hands out no reference to memory that another handle could write or free.
#![allow(unsafe_code)]

/// Asserts the size of a struct that the bridge repeats, and the offsets of some of its fields.
macro_rules! assert_layout {
    ($type:ty: $size:literal $(, $field:ident: $offset:literal)*) => {
        const _: () =
            assert!(size_of::<$type>() == $size $(&& std::mem::offset_of!($type, $field) == $offset)*);
    };
}

pub(crate) mod attention;
pub(crate) mod autograd;
pub(crate) mod backend;
pub(crate) mod block;
pub(crate) mod bytes;
pub(crate) mod call;
pub(crate) mod draws;
pub(crate) mod exit;
mod few_rows;
pub(crate) mod fused;
pub(crate) mod generator;
pub(crate) mod group;
pub(crate) mod hollow;
pub(crate) mod inspect;
pub(crate) mod lists;
mod loops;
pub(crate) mod many_rows;
pub(crate) mod medium;
pub(crate) mod nccl;
pub(crate) mod nccl_trial;
pub(crate) mod node;
pub(crate) mod note;
pub(crate) mod number;
#[cfg(all(libtorch_cuda, target_os = "linux"))]
mod nvrtc;
pub(crate) mod observer;
pub(crate) mod one_row;
pub(crate) mod pages;
pub(crate) mod pool;
mod ranges;
pub(crate) mod read_only;
pub(crate) mod remainders;
pub(crate) mod sizes;
pub(crate) mod storages;
pub(crate) mod stream;
pub(crate) mod tensors;
pub(crate) mod threads;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod trim;
pub(crate) mod unrounded;

use std::ffi::{CStr, CString, c_char, c_void};
use std::panic::{self, AssertUnwindSafe};

use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};

/// What a bridge function returns: null, or a `malloc`ed message that the caller owns.
#[must_use]
#[repr(transparent)]
struct Status(*mut c_char);

/// Turns a bridge function's exception, if it caught one, into an error.
#[inline]
fn check(status: Status) -> Result<()> {
    if status.0.is_null() { Ok(()) } else { Err(take_error(status)) }
}

#[cold]
fn take_error(status: Status) -> Error {
    unsafe extern "C" {
        fn free(pointer: *mut c_void);
    }
    // SAFETY: a `Status` that is not null comes from `strdup` in `guarded`, and is consumed here.
    unsafe {
        let error = Error::from_torch(&CStr::from_ptr(status.0).to_string_lossy());
        free(status.0.cast());
        error
    }
}

/// Runs the body of a callback, and gives the bridge its error or its panic to throw.
fn answer(body: impl FnOnce() -> Result<()>) -> Status {
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    let Err(error) = outcome.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))) else {
        return Status(std::ptr::null_mut());
    };
    let message = CString::new(error.to_string()).unwrap_or_default();
    // SAFETY: the message is a C string.
    Status(unsafe { libc::strdup(message.as_ptr()) })
}

/// Owns the tensor that a bridge function makes.
///
/// # Safety
/// Unless it fails, `make` must write a pointer from C++'s `new at::Tensor` to its argument.
#[inline]
unsafe fn new_tensor(
    make: impl FnOnce(*mut *mut torch_sys::C_tensor) -> Status,
) -> Result<tch::Tensor> {
    let mut tensor = std::ptr::null_mut();
    check(make(&raw mut tensor))?;
    // SAFETY: by the caller's guarantee; tch frees it with `delete`.
    Ok(unsafe { tch::Tensor::from_ptr(tensor) })
}

/// What the members of a group do with a tensor that each has, in place.
#[derive(Clone, Copy)]
pub(crate) enum Exchange {
    /// Each gets the sum.
    Sum,
    /// The member of this number gets the sum.
    SumTo(usize),
    /// Each gets this member's.
    From(usize),
}

/// A `c10::Device`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
struct RawDevice {
    kind: i8,
    index: i8,
}
assert_layout!(RawDevice: 2, index: 1);

impl RawDevice {
    // From `c10::DeviceType`.
    const CPU: i8 = 0;
    const CUDA: i8 = 1;
    const MPS: i8 = 13;

    fn new(device: AnyDevice) -> Result<Self> {
        Ok(match device.check_index()? {
            AnyDevice::Cpu(_) => Self { kind: Self::CPU, index: -1 },
            AnyDevice::Cuda(index) => Self { kind: Self::CUDA, index: index as i8 },
            AnyDevice::Mps => Self { kind: Self::MPS, index: 0 },
        })
    }

    #[inline]
    fn to_any(self) -> Result<AnyDevice> {
        match self.kind {
            Self::CPU => Ok(AnyDevice::Cpu(0)),
            Self::CUDA => Ok(AnyDevice::Cuda(self.index.max(0) as usize)),
            Self::MPS => Ok(AnyDevice::Mps),
            other => Err(Error::new(
                ErrorKind::Unavailable,
                format!(
                    "typetorch supports CPU, CUDA and MPS tensors, not libtorch's device type {other}"
                ),
            )),
        }
    }
}
