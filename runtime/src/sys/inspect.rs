//! A tensor's metadata, including the identities that tch does not expose.

use std::{marker::PhantomData, mem::MaybeUninit, slice};

use smallvec::SmallVec;
use tch::Kind;
use torch_sys::C_tensor;

use super::{RawDevice, Status, check};
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};

unsafe extern "C" {
    fn tt_inspect(tensor: *const C_tensor, facts: *mut Facts<'_>) -> Status;
}

/// Sizes or strides. Up to six need no allocation.
pub(crate) type Dims = SmallVec<[i64; 6]>;

/// An address that identifies a libtorch object while it lives; 0 for none.
pub(crate) type Id = usize;

/// What libtorch knows about a tensor. All zero for an undefined one.
///
/// Read it and let it go: an in-place change of shape through another handle outdates it.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Facts<'a> {
    /// Equal for all handles on one tensor.
    pub id: Id,
    /// Equal for all views of one storage. 0 unless `strided`.
    pub storage: Id,
    /// The tensor that autograd regards this as a view of.
    pub base: Id,
    pub(super) data: *mut u8,
    sizes: *const i64,
    strides: *const i64,
    rank: i64,
    /// Where the first element is in the storage, in elements.
    pub offset: i64,
    pub elements: i64,
    /// The size of the whole storage.
    pub storage_bytes: i64,
    pub(super) device: RawDevice,
    pub(super) scalar_type: i8,
    /// An ordinary tensor whose bytes are its values: not sparse, quantized or lazily negated.
    pub strided: bool,
    /// Its elements fill one run of the storage, each once, in any order.
    pub dense: bool,
    /// Dense and in row-major order.
    pub contiguous: bool,
    /// An autograd leaf that requires a gradient.
    pub trainable: bool,
    /// The result of an operation that autograd recorded.
    pub computed: bool,
    pub has_gradient: bool,
    tensor: PhantomData<&'a tch::Tensor>,
}

// SAFETY: its pointers are only read, and lead to metadata that the borrow keeps alive.
unsafe impl Sync for Facts<'_> {}

/// tch's kinds, at their positions in `c10::ScalarType`.
const KINDS: [Option<Kind>; 27] = {
    use Kind::*;
    let mut kinds = [None; 27];
    let classic = [
        Uint8,
        Int8,
        Int16,
        Int,
        Int64,
        Half,
        Float,
        Double,
        ComplexHalf,
        ComplexFloat,
        ComplexDouble,
        Bool,
        QInt8,
        QUInt8,
        QInt32,
        BFloat16,
    ];
    let mut i = 0;
    while i < classic.len() {
        kinds[i] = Some(classic[i]);
        i += 1;
    }
    kinds[23] = Some(Float8e5m2);
    kinds[24] = Some(Float8e4m3fn);
    kinds[25] = Some(Float8e5m2fnuz);
    kinds[26] = Some(Float8e4m3fnuz);
    kinds
};

/// `kind` as a `c10::ScalarType`, or -1, which libtorch refuses.
pub(super) fn scalar_type(kind: Kind) -> i8 {
    // The first sixteen are declared in libtorch's order.
    let guess = kind as usize;
    if KINDS.get(guess) == Some(&Some(kind)) {
        return guess as i8;
    }
    KINDS.iter().position(|&known| known == Some(kind)).map_or(-1, |position| position as i8)
}

/// Reads `tensor`'s metadata in one call, with no allocation.
#[inline]
pub(crate) fn inspect(tensor: &tch::Tensor) -> Result<Facts<'_>> {
    let mut facts = MaybeUninit::uninit();
    // SAFETY: the pointer is to a live `at::Tensor`, and the bridge initialises all of `facts`,
    // whose layout its own `Facts` repeats.
    unsafe {
        check(tt_inspect(tensor.as_ptr(), facts.as_mut_ptr()))?;
        Ok(facts.assume_init())
    }
}

impl Facts<'_> {
    /// False for `tch::Tensor::new()` and for an absent gradient.
    pub fn defined(&self) -> bool {
        self.id != 0
    }

    pub fn sizes(&self) -> &[i64] {
        self.dims(self.sizes)
    }

    /// Empty unless `strided`.
    pub fn strides(&self) -> &[i64] {
        self.dims(self.strides)
    }

    fn dims(&self, start: *const i64) -> &[i64] {
        if start.is_null() {
            return &[];
        }
        // SAFETY: libtorch keeps `rank` values there, in the tensor that this value borrows.
        unsafe { slice::from_raw_parts(start, self.rank as usize) }
    }

    #[inline]
    pub fn kind(&self) -> Result<Kind> {
        KINDS.get(self.scalar_type as usize).copied().flatten().ok_or_else(|| {
            let number = self.scalar_type;
            Error::new(ErrorKind::DType, format!("tch has no name for libtorch's dtype {number}"))
        })
    }

    /// The physical device: every CPU tensor answers `cpu:0`.
    #[inline]
    pub fn device(&self) -> Result<AnyDevice> {
        self.device.to_any()
    }
}
