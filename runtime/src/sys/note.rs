//! What typetorch remembers about a parameter, on the tensor itself and so for all its handles.

use std::ffi::c_void;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::{mem::ManuallyDrop, ptr};

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;
use torch_sys::C_tensor;

use super::hollow::Origin;
use super::inspect::{TensorMeta, inspect};
use super::node::tt_rebind;
use super::{Status, answer, check};
use crate::error::{Error, ErrorKind, Result};
use crate::locked::Locked;

unsafe extern "C" {
    fn tt_attach_note(
        tensor: *const C_tensor,
        value: *const c_void,
        on_gradient: unsafe extern "C" fn(*const c_void, *mut C_tensor) -> Status,
        release: unsafe extern "C" fn(*const c_void),
        held: &mut *const c_void,
    ) -> Status;
}

#[derive(Default)]
pub(crate) struct Note {
    /// It is a raw tensor that `freeze` froze, which nothing else tells from a buffer.
    frozen: AtomicBool,
    summed: AtomicU8,
    /// The parameters that it is a copy of, directly or through other copies.
    originals: SmallVec<Weak<Note>, 1>,
    /// This copy has been stepped, listed, or had its gradient read or cleared, so that is not lost.
    independent: AtomicBool,
    /// A move makes a note for each parameter, and most never need these.
    rare: OnceLock<Box<Rare>>,
}

#[derive(Default)]
struct Rare {
    /// Its copies that have had a gradient since its own was last cleared.
    copies_with_gradient: Mutex<Vec<Arc<Note>>>,
    /// See [`unrounded`](super::unrounded).
    unrounded: Mutex<Option<tch::Tensor>>,
    /// The file that it was loaded from, and its version then.
    source: Mutex<Option<(Arc<dyn Origin>, u32)>>,
    /// What takes its gradient from a backward pass, and the number that that knows it by.
    taker: Mutex<Option<(Arc<dyn GradientTaker>, usize)>>,
    /// Set if it is one of the tensors that are divided over ranks.
    holders: Mutex<Option<Arc<dyn Holders>>>,
    /// A hash of its last load and the steps since. Ranks cannot compare such a tensor's values, so they compare this.
    history: AtomicU64,
}

/// Gets gradients during a backward pass, each as soon as it is complete.
pub(crate) trait GradientTaker: Send + Sync {
    fn take(&self, number: usize, gradient: tch::Tensor) -> Result<()>;
}

/// The ranks that a model's tensors are divided over.
pub(crate) trait Holders: Send + Sync {
    /// The sums of `values` over the ranks that hold one copy of the model. All ranks must make this `call`.
    fn sum(&self, call: &str, values: [f64; 2]) -> Result<[f64; 2]>;
}

/// What data parallelism has made of a parameter's gradient.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Summed {
    /// Nothing, or the gradient has been cleared since.
    No,
    /// It is that of a whole step.
    Whole,
    /// It is that of the batches so far, and the next adds to it.
    SoFar,
    /// As `SoFar`, but the ranks have yet to exchange theirs, so the parameter shows none.
    Withheld,
}

impl Note {
    /// The note of `tensor`, which gets one if it has none.
    pub fn of(tensor: &tch::Tensor) -> Result<&Self> {
        inspect(tensor)?.note().map_or_else(|| attach(tensor, Self::default()), Ok)
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen.load(Relaxed)
    }

    pub fn set_frozen(&self) {
        self.frozen.store(true, Relaxed);
    }

    pub fn summed(&self) -> Summed {
        [Summed::No, Summed::Whole, Summed::SoFar, Summed::Withheld]
            [self.summed.load(Relaxed) as usize]
    }

    pub fn set_summed(&self, summed: Summed) {
        self.summed.store(summed as u8, Relaxed);
    }

    /// Notes that, if this is a copy, its gradient is not meant for its originals.
    pub fn set_independent(&self) {
        self.independent.store(true, Relaxed);
    }

    /// Notes that the program has discarded the gradient.
    pub fn set_cleared(&self) {
        self.set_independent();
        self.set_summed(Summed::No);
        self.rare.get().inspect(|rare| rare.copies_with_gradient.locked().clear());
    }

    /// Fails if the gradient is `Withheld`: still accumulating on each rank, and so not in `grad`.
    pub fn expect_shown(&self) -> Result<()> {
        if self.summed() != Summed::Withheld {
            return Ok(());
        }
        let message = "its gradient is accumulating apart on each rank: give the last batch to \
                       `backward` or `step`, not to `accumulate`";
        Err(Error::new(ErrorKind::Invalid, message))
    }

    /// Fails if a gradient went to a copy of the parameter, and nothing has made use of it there.
    pub fn expect_no_lost_gradient(&self) -> Result<()> {
        let is_used = |copy: &Arc<Self>| copy.independent.load(Relaxed);
        if self.rare.get().is_none_or(|rare| rare.copies_with_gradient.locked().iter().all(is_used))
        {
            return Ok(());
        }
        let message = "its gradient went to a copy, so it would not train: `to_device` and `to_dtype` \
                       make new parameters, and a forward pass needs `value_on` or `cast`";
        Err(Error::new(ErrorKind::Invalid, message))
    }

    pub fn set_taker(&self, taker: Option<(Arc<dyn GradientTaker>, usize)>) {
        *self.rare().taker.locked() = taker;
    }

    pub fn holders(&self) -> Option<Arc<dyn Holders>> {
        self.rare.get()?.holders.locked().clone()
    }

    pub fn set_holders(&self, holders: Arc<dyn Holders>) {
        *self.rare().holders.locked() = Some(holders);
        self.rare().history.store(0, Relaxed);
    }

    pub fn history(&self) -> u64 {
        self.rare.get().map_or(0, |rare| rare.history.load(Relaxed))
    }

    /// Notes a load, which `source` describes.
    pub fn set_loaded(&self, source: impl Hash) {
        self.rare.get().inspect(|rare| rare.history.store(FxBuildHasher.hash_one(source), Relaxed));
    }

    /// Notes a step, which `settings` describe.
    pub fn set_stepped(&self, settings: u64) {
        self.set_loaded((self.history(), settings));
    }

    pub(super) fn unrounded(&self) -> MutexGuard<'_, Option<tch::Tensor>> {
        self.rare().unrounded.locked()
    }

    pub(super) fn source(&self, version: u32) -> Option<Arc<dyn Origin>> {
        let source = self.rare.get()?.source.locked();
        source.as_ref().filter(|source| source.1 == version).map(|source| Arc::clone(&source.0))
    }

    pub(super) fn set_source(&self, origin: Arc<dyn Origin>, version: u32) {
        *self.rare().source.locked() = Some((origin, version));
    }

    fn rare(&self) -> &Rare {
        self.rare.get_or_init(Box::default)
    }

    fn on_gradient(self: &Arc<Self>) {
        if self.independent.load(Relaxed) {
            return;
        }
        for original in self.originals.iter().filter_map(Weak::upgrade) {
            let mut copies = original.rare().copies_with_gradient.locked();
            copies.retain(|copy| !copy.independent.load(Relaxed) && !Arc::ptr_eq(copy, self));
            // One copy that is gone, and so can never become independent, says all that more would.
            if copies.iter().all(|copy| Arc::strong_count(copy) > 1) {
                copies.push(Arc::clone(self));
            }
        }
    }
}

/// Notes that the new parameter `copy` is a copy of `original`.
pub(crate) fn mark_copy(
    copy: &tch::Tensor,
    original: &tch::Tensor,
    meta: &TensorMeta<'_>,
) -> Result<()> {
    let note = meta.note().map_or_else(|| attach(original, Note::default()), Ok)?;
    // SAFETY: every `Note` that a tensor carries is in an `Arc`, of which this takes no count.
    let shared = ManuallyDrop::new(unsafe { Arc::from_raw(ptr::from_ref(note)) });
    let mut originals = SmallVec::<_, 1>::from([Arc::downgrade(&shared)]);
    if !note.independent.load(Relaxed) {
        originals.extend(note.originals.iter().filter(|older| older.strong_count() > 0).cloned());
    }
    attach(copy, Note { originals, ..Note::default() }).map(drop)
}

fn attach(tensor: &tch::Tensor, note: Note) -> Result<&Note> {
    unsafe extern "C" fn on_gradient(note: *const c_void, slot: *mut C_tensor) -> Status {
        // SAFETY: the bridge passes the pointer from `Arc::into_raw` below, whose count it holds.
        let note = ManuallyDrop::new(unsafe { Arc::from_raw(note.cast::<Note>()) });
        note.on_gradient();
        let taker = note.rare.get().and_then(|rare| rare.taker.locked().clone());
        answer(|| {
            let Some((taker, number)) = taker else { return Ok(()) };
            // SAFETY: `slot` is the tensor's gradient, whose lock autograd holds.
            let gradient = unsafe {
                let gradient = tch::Tensor::clone_from_ptr(slot);
                tt_rebind(slot, tch::Tensor::new().as_ptr());
                gradient
            };
            taker.take(number, gradient)
        })
    }
    unsafe extern "C" fn release(note: *const c_void) {
        // SAFETY: the bridge passes that pointer here once.
        drop(unsafe { Arc::from_raw(note.cast::<Note>()) });
    }
    let (value, mut held) = (Arc::into_raw(Arc::new(note)).cast(), ptr::null());
    // SAFETY: the tensor is live. Unless the call fails, `held` is a note that it keeps for good.
    unsafe {
        check(tt_attach_note(tensor.as_ptr(), value, on_gradient, release, &mut held))?;
        Ok(&*held.cast())
    }
}
