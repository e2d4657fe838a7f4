//! A tensor's elements as plain memory.

use std::slice;

use tch::Kind;
use torch_sys::C_tensor;

use super::inspect::{Facts, Id, inspect, scalar_type};
use super::{RawDevice, Status, check, new_tensor};
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};

unsafe extern "C" {
    fn tt_alias(
        tensor: Id,
        scalar_type: i8,
        offset: i64,
        length: i64,
        out: *mut *mut C_tensor,
    ) -> Status;
    fn tt_cast(to: *mut u8, to_type: i8, from: *const u8, from_type: i8, length: i64) -> Status;
    fn tt_allocate(bytes: i64, device: RawDevice, pinned: bool, out: *mut *mut C_tensor) -> Status;
}

impl<'a> Facts<'a> {
    /// Where a dense host tensor's elements are, and their size in bytes.
    fn host_run(&self) -> Result<(*mut u8, usize)> {
        let width = self.kind()?.elt_size_in_bytes() as i64;
        if self.elements == 0 {
            return Ok((std::ptr::dangling_mut(), 0));
        }
        let inside = (self.offset + self.elements) * width <= self.storage_bytes;
        if !(self.dense && inside && self.device.kind == RawDevice::CPU && !self.data.is_null()) {
            return Err(Error::new(
                ErrorKind::Invalid,
                "the tensor's elements are not one run of host memory",
            ));
        }
        Ok((self.data, (self.elements * width) as usize))
    }

    /// The elements of a dense host tensor, in the order of its strides.
    pub fn host_bytes(&self) -> Result<&'a [u8]> {
        let (start, len) = self.host_run()?;
        // SAFETY: `host_run` checked the run against the storage, which the borrowed tensor keeps alive.
        Ok(unsafe { slice::from_raw_parts(start, len) })
    }

    /// A vector of `kind` on this tensor's storage, unknown to autograd. `offset` counts elements
    /// of `kind` from the storage's start.
    pub fn alias(&self, kind: Kind, offset: usize, length: usize) -> Result<tch::Tensor> {
        assert!(self.strided);
        // SAFETY: `id` is the address of the borrowed tensor's `TensorImpl`; the bridge checks the bounds.
        unsafe {
            new_tensor(|out| {
                tt_alias(self.id, scalar_type(kind), offset as i64, length as i64, out)
            })
        }
    }

    /// The elements of a dense tensor as a vector, in the order of its strides.
    pub fn flat(&self) -> Result<tch::Tensor> {
        // An empty view may start past the end of its storage.
        let offset = if self.elements == 0 { 0 } else { self.offset as usize };
        self.alias(self.kind()?, offset, self.elements as usize)
    }
}

/// The elements of dense host tensors, for writing; `None` for one that overlaps an earlier one in memory.
///
/// The caller has the model by `&mut`, and reads none of it through libtorch meanwhile.
pub(crate) fn host_bytes_mut(tensors: &mut [tch::Tensor]) -> Result<Vec<Option<&mut [u8]>>> {
    let runs =
        tensors.iter().map(|tensor| inspect(tensor)?.host_run()).collect::<Result<Vec<_>>>()?;
    let mut by_address: Vec<usize> = (0..runs.len()).collect();
    by_address.sort_unstable_by_key(|&i| runs[i].0);
    let mut slices: Vec<_> = runs.iter().map(|_| None).collect();
    let mut end = 0;
    for i in by_address {
        let (start, len) = runs[i];
        if start.addr() >= end {
            end = start.addr() + len;
            // SAFETY: `host_run` checked the run, and it starts after the end of every other slice made here.
            slices[i] = Some(unsafe { slice::from_raw_parts_mut(start, len) });
        }
    }
    Ok(slices)
}

/// Converts host elements exactly as libtorch's `to` does.
pub(crate) fn cast(to: &mut [u8], to_kind: Kind, from: &[u8], from_kind: Kind) -> Result<()> {
    let (to_width, from_width) = (to_kind.elt_size_in_bytes(), from_kind.elt_size_in_bytes());
    let length = from.len() / from_width;
    if length == 0 {
        return Ok(());
    }
    assert_eq!(to.len(), length * to_width);
    assert!(
        to.as_ptr().addr().is_multiple_of(to_width)
            && from.as_ptr().addr().is_multiple_of(from_width)
    );
    // SAFETY: both slices hold `length` aligned elements, as asserted, and only `to` is written.
    check(unsafe {
        tt_cast(
            to.as_mut_ptr(),
            scalar_type(to_kind),
            from.as_ptr(),
            scalar_type(from_kind),
            length as i64,
        )
    })
}

/// A tensor of `len` page-locked host bytes, which `card` can copy to and from without blocking.
///
/// It must outlive those copies: libtorch does not keep it for them.
pub(crate) fn pinned(len: usize, card: usize) -> Result<tch::Tensor> {
    allocate(len, card, true)
}

/// A tensor of `len` bytes on `card`, or pinned for it, that can be dropped after a sticky error.
pub(super) fn allocate(len: usize, card: usize, pinned: bool) -> Result<tch::Tensor> {
    let (len, device) =
        (len.try_into().unwrap_or(i64::MAX), RawDevice::new(AnyDevice::Cuda(card))?);
    // SAFETY: the bridge writes a new tensor to `out` unless it fails.
    unsafe { new_tensor(|out| tt_allocate(len, device, pinned, out)) }
}
