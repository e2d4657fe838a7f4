//! A tensor's metadata, including the identities that tch does not expose.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::{ffi::c_void, marker::PhantomData, mem::MaybeUninit, ops::Deref, slice};

use smallvec::SmallVec;
use tch::Kind;
use torch_sys::C_tensor;

use super::note::Note;
use super::{RawDevice, Status, check};
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::locked::Locked;

unsafe extern "C" {
    fn tt_inspect(tensor: *const C_tensor, fields: *mut RawMeta<'_>) -> Status;
    fn tt_prefetch(tensors: *const *const C_tensor, count: usize);
}

/// Sizes or strides. Up to six need no allocation.
pub(crate) type Dims = SmallVec<i64, 6>;

/// An address that identifies a libtorch object while it lives; 0 for none.
pub(crate) type Id = usize;

/// What libtorch knew about a tensor when it was inspected. All zero for an undefined one.
#[derive(Clone, Copy)]
pub(crate) struct TensorMeta<'a> {
    fields: RawMeta<'a>,
    /// Copies, since another handle can resize the tensor: the sizes, and from `INLINE` on the strides.
    dims: [i64; 2 * INLINE],
    /// The same for more axes than fit there.
    long: Option<&'static [Vec<i64>; 2]>,
}

const INLINE: usize = 6;

/// The part of [`TensorMeta`] that the bridge writes.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct RawMeta<'a> {
    /// Equal for all handles on one tensor.
    pub id: Id,
    /// Equal for all views of one storage. 0 unless `strided`.
    pub storage: Id,
    /// The tensor that autograd regards this as a view of.
    pub base: Id,
    note: *const c_void,
    pub(super) data: *mut u8,
    sizes: *const i64,
    strides: *const i64,
    rank: i64,
    /// Where the first element is in the storage, in elements.
    pub offset: i64,
    pub elements: i64,
    /// The size of the whole storage.
    pub storage_bytes: i64,
    /// Counts the writes in place, through this tensor and its views.
    pub version: u32,
    /// How many handles there are on it.
    pub handles: u32,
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
    /// A view that was taken under `no_grad`, and so passes no gradient to its base.
    pub cut_off: bool,
    /// It was made in inference mode, and so has no `version`.
    pub inference: bool,
    /// Its storage has no memory: see [`hollow`](super::hollow).
    pub hollow: bool,
    tensor: PhantomData<&'a tch::Tensor>,
}
assert_layout!(
    RawMeta<'_>: 112, note: 24, sizes: 40, rank: 56, storage_bytes: 80, version: 88, device: 96,
    strided: 99, trainable: 102, cut_off: 105
);

// SAFETY: its raw pointers are followed only by `inspect`, by `Bytes` after a check, and to a note.
unsafe impl Sync for RawMeta<'_> {}

impl<'a> Deref for TensorMeta<'a> {
    type Target = RawMeta<'a>;

    #[inline]
    fn deref(&self) -> &RawMeta<'a> {
        &self.fields
    }
}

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
pub(crate) fn scalar_type(kind: Kind) -> i8 {
    // The first sixteen are declared in libtorch's order.
    let guess = kind as usize;
    if KINDS.get(guess) == Some(&Some(kind)) {
        return guess as i8;
    }
    KINDS.iter().position(|&known| known == Some(kind)).map_or(-1, |position| position as i8)
}

/// The other way.
#[inline]
pub(crate) fn kind_of(number: i8) -> Result<Kind> {
    KINDS.get(number as usize).copied().flatten().ok_or_else(|| {
        Error::new(ErrorKind::DType, format!("tch has no name for libtorch's dtype {number}"))
    })
}

/// Reads `tensor`'s metadata in one call.
#[inline]
pub(crate) fn inspect(tensor: &tch::Tensor) -> Result<TensorMeta<'_>> {
    let mut fields = MaybeUninit::<RawMeta<'_>>::uninit();
    // SAFETY: the pointer is to a live `at::Tensor`, and the bridge initialises all of `fields`. The
    // tensor has `rank` values at each pointer that is not null.
    let (fields, [sizes, strides]) = unsafe {
        check(tt_inspect(tensor.as_ptr(), fields.as_mut_ptr()))?;
        let fields = fields.assume_init();
        let dims = |start: *const i64| match start.is_null() {
            true => &[][..],
            false => slice::from_raw_parts(start, fields.rank as usize),
        };
        (fields, [dims(fields.sizes), dims(fields.strides)])
    };
    let long = (sizes.len() > INLINE).then(|| intern([sizes.into(), strides.into()]));
    // A loop of a fixed length, since a copy of any other is a call.
    let dims = std::array::from_fn(|index| match index.checked_sub(INLINE) {
        None => sizes.get(index).copied().unwrap_or(0),
        Some(index) => strides.get(index).copied().unwrap_or(0),
    });
    Ok(TensorMeta { fields, dims, long })
}

/// Makes inspecting `tensors` next several times faster if they are not in the cache.
pub(crate) fn prefetch<'a>(tensors: impl Iterator<Item = &'a tch::Tensor>) {
    let pointers: Vec<_> = tensors.map(tch::Tensor::as_ptr).collect();
    // SAFETY: the list holds that many live tensors.
    unsafe { tt_prefetch(pointers.as_ptr(), pointers.len()) }
}

/// A copy that lasts, made once for each of the few layouts with so many axes.
#[cold]
fn intern(dims: [Vec<i64>; 2]) -> &'static [Vec<i64>; 2] {
    static KNOWN: Mutex<BTreeSet<&[Vec<i64>; 2]>> = Mutex::new(BTreeSet::new());
    let mut known = KNOWN.locked();
    let lasting = known.get(&dims).copied().unwrap_or_else(|| Box::leak(Box::new(dims)));
    known.insert(lasting);
    lasting
}

impl<'a> TensorMeta<'a> {
    /// False for `tch::Tensor::new()` and for an absent gradient.
    pub fn defined(&self) -> bool {
        self.id != 0
    }

    /// Equal for tensors that may share elements: the storage, or for a sparse tensor its own id.
    pub fn memory(&self) -> Id {
        if self.strided { self.storage } else { self.id }
    }

    #[inline]
    pub fn sizes(&self) -> &[i64] {
        self.long.map_or_else(|| &self.dims[..self.rank as usize], |[sizes, _]| sizes)
    }

    /// Empty unless `strided`.
    #[inline]
    pub fn strides(&self) -> &[i64] {
        let rank = if self.strided { self.rank as usize } else { 0 };
        self.long.map_or_else(|| &self.dims[INLINE..][..rank], |[_, strides]| strides)
    }

    pub fn note(&self) -> Option<&'a Note> {
        // SAFETY: it is null, or the note that the borrowed tensor keeps for good.
        unsafe { self.fields.note.cast::<Note>().as_ref() }
    }

    #[inline]
    pub fn kind(&self) -> Result<Kind> {
        kind_of(self.scalar_type)
    }

    /// The physical device: every CPU tensor answers `cpu:0`.
    #[inline]
    pub fn device(&self) -> Result<AnyDevice> {
        self.device.to_any()
    }
}
