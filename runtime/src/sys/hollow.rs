//! Hollow tensors: tensors that have a shape and a dtype, and no memory.
//!
//! Their storage has an [`Origin`] in its place, which can make the values. Views and `detach` work as on
//! any tensor, and a kernel that asks for the elements fails.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::sync::{Arc, Mutex};

use tch::{Kind, Tensor};
use torch_sys::C_tensor;

use super::autograd::{recording, with_versions};
use super::block::Form;
use super::inspect::{Id, TensorMeta, inspect};
use super::medium::Medium;
use super::note::Note;
use super::{Status, check, new_tensor};
use crate::error::{Error, ErrorKind, Result};
use crate::locked::Locked;

unsafe extern "C" {
    fn tt_hollow(
        bytes: usize,
        origin: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
        refusal: *const c_char,
        out: *mut *mut C_tensor,
    ) -> Status;
    fn tt_hollow_out(
        tensor: Id,
        origin: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
        refusal: *const c_char,
    ) -> Status;
    fn tt_origin(tensor: Id) -> *mut c_void;
    fn tt_fill_hollow(tensor: Id, values: *const C_tensor) -> Status;
}

pub(super) const REFUSAL: &CStr =
    c"the tensor has no memory, since it rests in a file or belongs to an \
    outline: apply a `Plan` to its model and use it in a stage, or read it with `to_device`";

/// Where the values of a hollow storage come from. It always gives the same ones.
pub(crate) trait Origin: Send + Sync {
    /// A new host tensor, whose storage has them.
    fn values(&self) -> Result<Tensor>;

    /// How many operations that takes.
    fn steps(&self) -> usize {
        1
    }

    /// The file that they are read from.
    fn file(&self) -> Option<&dyn InFile> {
        None
    }

    /// Opens that, if they are one run of it.
    fn open(&self) -> Result<Option<Run>> {
        Ok(None)
    }

    /// A number that another process's origin shares if it gives the same values.
    fn fingerprint(&self) -> Option<u64> {
        None
    }

    /// Why it has none to give, if they are with another rank or replica.
    fn elsewhere(&self) -> Option<&'static CStr> {
        None
    }
}

/// The origin of a tensor whose values another rank or replica has. The text is the error for reading it.
pub(crate) struct Elsewhere(pub &'static CStr);

impl Elsewhere {
    pub const RANK: Self = Self(
        c"the tensor is sharded, and another rank has its values: save with `World::save`, run the model \
        with `infer`, or get all of it with `whole_model`",
    );

    pub fn refusal(&self) -> Error {
        Error::new(ErrorKind::Invalid, self.0.to_string_lossy())
    }
}

impl Origin for Elsewhere {
    fn values(&self) -> Result<Tensor> {
        Err(self.refusal())
    }

    fn elsewhere(&self) -> Option<&'static CStr> {
        Some(self.0)
    }
}

/// A file that tensors rest in.
pub(crate) trait InFile {
    /// Fails if it is not as it was when they were loaded.
    fn check_unchanged(&self) -> Result<()>;

    /// Stays readable although a save to `path` is about to replace or remove it.
    fn outlast_save(&self, path: &Path) -> Result<()>;
}

/// Elements of one dtype, from an offset in a file on.
pub(crate) struct Run {
    pub file: Arc<Medium<'static>>,
    pub offset: u64,
    pub kind: Kind,
}

/// Held while a storage's origin is read, replaced or freed.
static ORIGINS: Mutex<()> = Mutex::new(());

unsafe extern "C" fn release(origin: *mut c_void) {
    // SAFETY: the bridge passes the pointer from `Box::into_raw` in `boxed`, once.
    drop(unsafe { Box::from_raw(origin.cast::<Arc<dyn Origin>>()) });
}

/// The origin and its refusal, as the bridge takes them.
fn boxed(origin: Arc<dyn Origin>) -> (*mut c_void, *const c_char) {
    let refusal = origin.elsewhere().unwrap_or(REFUSAL).as_ptr();
    (Box::into_raw(Box::new(origin)).cast(), refusal)
}

/// A hollow vector of bytes on the host.
fn storage(bytes: usize, origin: Arc<dyn Origin>) -> Result<Tensor> {
    let (origin, refusal) = boxed(origin);
    // SAFETY: the bridge owns `origin` from here on, and writes a new tensor unless it fails.
    unsafe { new_tensor(|out| tt_hollow(bytes, origin, release, refusal, out)) }
}

/// A dense hollow tensor on the host.
pub(crate) fn new(like: &TensorMeta<'_>, kind: Kind, origin: Arc<dyn Origin>) -> Result<Tensor> {
    let bytes = Form::Like(like).elements().saturating_mul(kind.elt_size_in_bytes());
    lay_out(&storage(bytes, origin)?, kind, like, 0)
}

/// The same in row-major order.
pub(crate) fn sized(sizes: &[i64], kind: Kind, origin: Arc<dyn Origin>) -> Result<Tensor> {
    let elements = Form::RowMajor(sizes).elements();
    let all = storage(elements.saturating_mul(kind.elt_size_in_bytes()), origin)?;
    Ok(inspect(&all)?.alias(kind, 0, elements)?.f_view(sizes)?.f_data()?)
}

/// A tensor on the storage of `all`, with the sizes and strides of `like`. It is no view to autograd.
fn lay_out(all: &Tensor, kind: Kind, like: &TensorMeta<'_>, offset: i64) -> Result<Tensor> {
    let all = inspect(all)?;
    let mut vector = all.alias(kind, 0, all.storage_bytes as usize / kind.elt_size_in_bytes())?;
    Ok(vector.f_as_strided_(like.sizes(), like.strides(), offset)?)
}

impl TensorMeta<'_> {
    fn with_origin<T>(&self, body: impl FnOnce(&mut Arc<dyn Origin>) -> T) -> Option<T> {
        let _held = self.hollow.then(|| ORIGINS.locked())?;
        // SAFETY: `id` is the address of the borrowed tensor's `TensorImpl`. The origin lives until the
        // storage is filled, which takes the lock too.
        unsafe { tt_origin(self.id).cast::<Arc<dyn Origin>>().as_mut() }.map(body)
    }

    /// `None` unless the tensor is hollow.
    pub fn origin(&self) -> Option<Arc<dyn Origin>> {
        self.with_origin(|origin| Arc::clone(origin))
    }

    /// Gives a hollow storage, and so all tensors on it, other values.
    pub fn set_origin(&self, new: Arc<dyn Origin>) {
        drop(self.with_origin(|origin| std::mem::replace(origin, new)));
    }

    /// Whether the tensor's elements are all of its storage, in row-major order.
    pub fn is_whole(&self) -> bool {
        let width = self.kind().map_or(0, |kind| kind.elt_size_in_bytes() as i64);
        self.contiguous && self.elements * width == self.storage_bytes
    }

    /// An origin in a file that has the tensor's values, as far as its version counter shows.
    pub fn origin_in_file(&self) -> Option<Arc<dyn Origin>> {
        let noted = || self.note()?.source(self.version);
        self.origin().or_else(noted).filter(|origin| origin.file().is_some() && self.is_whole())
    }

    /// Whether another rank or replica has its values.
    pub fn is_elsewhere(&self) -> bool {
        self.origin().is_some_and(|origin| origin.elsewhere().is_some())
    }

    /// Frees the memory of the storage, and so makes all tensors on it hollow.
    pub fn hollow_out(&self, origin: Arc<dyn Origin>) -> Result<()> {
        assert!(self.strided && !self.hollow);
        let (origin, refusal) = boxed(origin);
        // SAFETY: `id` is the address of the borrowed tensor's `TensorImpl`, and the bridge owns `origin`.
        check(unsafe { tt_hollow_out(self.id, origin, release, refusal) })
    }

    /// Gives a hollow storage the memory of `values`, which is on its device.
    pub fn fill(&self, values: &Tensor) -> Result<()> {
        // The origin is dropped after the lock, since its own tensors may be hollow.
        let _origin = self.origin();
        // SAFETY: `id` is the address of the borrowed tensor's `TensorImpl`, and `values` is live.
        self.with_origin(|_| check(unsafe { tt_fill_hollow(self.id, values.as_ptr()) }))
            .unwrap_or(Ok(()))
    }
}

/// Notes that `origin` has the values that `tensor` has now.
pub(crate) fn remember(tensor: &Tensor, origin: Arc<dyn Origin>) -> Result<()> {
    Note::of(tensor)?.set_source(origin, inspect(tensor)?.version);
    Ok(())
}

fn values_of(origin: &dyn Origin) -> Result<Tensor> {
    with_versions(|| recording(false, || origin.values()))
}

/// A handle on `tensor`, or if that is hollow a new tensor with its values.
pub(crate) fn readable(tensor: &Tensor) -> Result<Tensor> {
    let meta = inspect(tensor)?;
    match meta.origin() {
        Some(origin) => lay_out(&values_of(&*origin)?, meta.kind()?, &meta, meta.offset),
        None => Ok(tensor.shallow_clone()),
    }
}

/// Brings the values of `tensor` into host memory for good, if it is hollow.
pub(crate) fn wake(tensor: &Tensor) -> Result<()> {
    let meta = inspect(tensor)?;
    meta.origin().map_or(Ok(()), |origin| meta.fill(&values_of(&*origin)?))
}

/// A tensor that keeps the values that `tensor` has now. It is hollow if that is.
pub(crate) fn snapshot(tensor: &Tensor) -> Result<Tensor> {
    let meta = inspect(tensor)?;
    let Some(origin) = meta.origin() else {
        return Ok(tensor.f_detach()?.f_to_dtype(meta.kind()?, false, true)?);
    };
    lay_out(&storage(meta.storage_bytes as usize, origin)?, meta.kind()?, &meta, meta.offset)
}
