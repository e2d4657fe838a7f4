//! Host memory that libtorch also uses.
//!
//! Any handle on a tensor can write or resize it, and new memory is uninitialised. So Rust never
//! holds a reference to such memory, and checks at each use that the tensor still has it. As between
//! libtorch's own kernels, a write that races with another access gives unspecified elements.

use std::os::fd::AsRawFd;
use std::{fs::File, io, marker::PhantomData, ops::Range, ptr};

use tch::Kind;

use super::inspect::{Id, TensorMeta, scalar_type};
use super::{RawDevice, Status, check};
use crate::error::{Error, ErrorKind, Result};

unsafe extern "C" {
    fn tt_holds(tensor: Id, start: *const u8, len: usize) -> bool;
    fn tt_cast(to: *mut u8, to_type: i8, from: *const u8, from_type: i8, length: i64) -> Status;
}

/// A run of bytes in a tensor or a block, to read or to write.
#[derive(Clone, Copy)]
pub(crate) struct Bytes<'a> {
    start: *mut u8,
    len: usize,
    /// The tensor that they belong to; 0 if they stay where they are for `'a`.
    owner: Id,
    borrow: PhantomData<&'a ()>,
}

// SAFETY: the memory is reached only through raw pointers, and libtorch shares it between threads.
unsafe impl Send for Bytes<'_> {}
// SAFETY: as above.
unsafe impl Sync for Bytes<'_> {}

#[cold]
fn not_host_memory() -> Error {
    Error::new(ErrorKind::Invalid, "the tensor's elements are not one run of host memory")
}

impl<'a> TensorMeta<'a> {
    /// The elements of a dense host tensor, in the order of its strides.
    pub fn bytes(&self) -> Result<Bytes<'a>> {
        let len = self.elements as usize * self.kind()?.elt_size_in_bytes();
        if self.hollow {
            return Err(Error::new(ErrorKind::Invalid, super::hollow::REFUSAL.to_string_lossy()));
        }
        if len > 0 && !(self.dense && self.device.kind == RawDevice::CPU) {
            return Err(not_host_memory());
        }
        Ok(Bytes { start: self.data, len, owner: self.id, borrow: PhantomData })
    }
}

impl Bytes<'_> {
    /// # Safety
    /// The memory must stay allocated for the result's lifetime, with no Rust reference to it.
    pub(super) unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len, owner: 0, borrow: PhantomData }
    }

    pub fn len(self) -> usize {
        self.len
    }

    pub fn address(self) -> usize {
        self.start.addr()
    }

    pub fn slice(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len);
        Self { start: self.start.wrapping_add(range.start), len: range.len(), ..self }
    }

    pub fn split_at(self, position: usize) -> (Self, Self) {
        (self.slice(0..position), self.slice(position..self.len))
    }

    /// A pointer that is good for `len` bytes.
    pub(super) fn pointer(self) -> Result<*mut u8> {
        if self.len == 0 {
            return Ok(ptr::dangling_mut::<u128>().cast());
        }
        // SAFETY: an `owner` is the address of the borrowed tensor's `TensorImpl`.
        let held = self.owner == 0 || unsafe { tt_holds(self.owner, self.start, self.len) };
        if held { Ok(self.start) } else { Err(not_host_memory()) }
    }

    pub fn zero(self) -> Result<()> {
        // SAFETY: `pointer` is good for `len` bytes.
        unsafe { self.pointer()?.write_bytes(0, self.len) };
        Ok(())
    }

    /// Fills them from the start of `source`.
    pub fn copy_from(self, source: Bytes<'_>) -> Result<()> {
        // SAFETY: both pointers are good for `len` bytes, which may overlap.
        unsafe { ptr::copy(source.slice(0..self.len).pointer()?, self.pointer()?, self.len) };
        Ok(())
    }

    pub fn copy_from_slice(self, source: &[u8]) -> Result<()> {
        // SAFETY: both pointers are good for `len` bytes, and no reference leads to ours.
        unsafe { self.pointer()?.copy_from_nonoverlapping(source[..self.len].as_ptr(), self.len) };
        Ok(())
    }

    /// Copies them to the start of `target`.
    pub fn copy_to_slice(self, target: &mut [u8]) -> Result<()> {
        // SAFETY: as in `copy_from_slice`.
        unsafe {
            self.pointer()?.copy_to_nonoverlapping(target[..self.len].as_mut_ptr(), self.len)
        };
        Ok(())
    }

    /// Their CRC-32, taken through a buffer that stays in the cache.
    pub fn crc32(self) -> Result<u32> {
        let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), [0; 8 << 10]);
        for start in (0..self.len).step_by(buffer.len()) {
            let piece = self.slice(start..self.len.min(start + buffer.len()));
            piece.copy_to_slice(&mut buffer)?;
            hasher.update(&buffer[..piece.len]);
        }
        Ok(hasher.finalize())
    }

    /// Fills them from `file`, as `read_exact_at` does.
    pub fn read_from(self, file: &File, offset: u64) -> Result<io::Result<()>> {
        self.in_system_calls(io::ErrorKind::UnexpectedEof, |start, len, done| {
            let position = (offset + done as u64) as libc::off_t;
            // SAFETY: `start` is good for `len` bytes.
            unsafe { libc::pread(file.as_raw_fd(), start.cast(), len, position) }
        })
    }

    /// Writes them to `file`, as `write_all` does.
    pub fn write_to(self, file: &File) -> Result<io::Result<()>> {
        // SAFETY: `start` is good for `len` bytes.
        let write =
            |start: *mut u8, len, _| unsafe { libc::write(file.as_raw_fd(), start.cast(), len) };
        self.in_system_calls(io::ErrorKind::WriteZero, write)
    }

    /// Repeats `call` until it has handled all the bytes. It gets the start and the length of some
    /// that are left and the count of those done, and returns what `read` or `write` would.
    fn in_system_calls(
        self,
        stalled: io::ErrorKind,
        call: impl Fn(*mut u8, usize, usize) -> isize,
    ) -> Result<io::Result<()>> {
        let (start, mut done) = (self.pointer()?, 0);
        while done < self.len {
            // macOS refuses 2 GiB at once.
            match call(start.wrapping_add(done), (self.len - done).min(1 << 30), done) {
                0 => return Ok(Err(stalled.into())),
                count if count > 0 => done += count as usize,
                _ => match io::Error::last_os_error() {
                    error if error.kind() == io::ErrorKind::Interrupted => {}
                    error => return Ok(Err(error)),
                },
            }
        }
        Ok(Ok(()))
    }

    /// Fills them with elements of `kind` from the start of `source`, exactly as libtorch's `to` does.
    pub fn cast_from(self, kind: Kind, source: Bytes<'_>, source_kind: Kind) -> Result<()> {
        let (width, source_width) = (kind.elt_size_in_bytes(), source_kind.elt_size_in_bytes());
        let length = self.len / width;
        let (to, from) = (self.pointer()?, source.slice(0..length * source_width).pointer()?);
        assert!(to.addr().is_multiple_of(width) && from.addr().is_multiple_of(source_width));
        // SAFETY: both pointers are good for `length` aligned elements.
        check(unsafe {
            tt_cast(to, scalar_type(kind), from, scalar_type(source_kind), length as i64)
        })
    }

    /// Whether any of these floats of `kind` is infinite. False for any other dtype.
    pub fn has_infinity(self, kind: Kind) -> Result<bool> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn twice_as_wide(bytes: Bytes<'_>, kind: Kind) -> Result<bool> {
                bytes.scan_for_infinity(kind)
            }
            // SAFETY: the processor has the feature.
            return unsafe { twice_as_wide(self, kind) };
        }
        self.scan_for_infinity(kind)
    }

    #[inline(always)]
    fn scan_for_infinity(self, kind: Kind) -> Result<bool> {
        macro_rules! any_is {
            ($infinity:expr, $word:ty) => {{
                let (words, mut found) = (self.pointer()?.cast::<$word>(), 0);
                for index in 0..self.len / size_of::<$word>() {
                    // SAFETY: the word lies within `len`.
                    let word = unsafe { words.add(index).read_unaligned() };
                    // A mask as wide as the word keeps the loop in vector registers.
                    found |= if word << 1 == $infinity.to_bits() << 1 { <$word>::MAX } else { 0 };
                }
                found != 0
            }};
        }
        Ok(match kind {
            Kind::Half | Kind::ComplexHalf => any_is!(half::f16::INFINITY, u16),
            Kind::BFloat16 => any_is!(half::bf16::INFINITY, u16),
            Kind::Float | Kind::ComplexFloat => any_is!(f32::INFINITY, u32),
            Kind::Double | Kind::ComplexDouble => any_is!(f64::INFINITY, u64),
            _ => false,
        })
    }
}
