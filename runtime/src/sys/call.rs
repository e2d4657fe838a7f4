//! Lets a function answer a thread's libtorch operations in their place, and keep them to run later.

use std::ffi::c_void;
use std::{marker::PhantomData, mem::ManuallyDrop, ptr};

use tch::Tensor;
use torch_sys::C_tensor;

use super::node::tt_rebind;
use super::{Status, answer, check, new_tensor};
use crate::error::Result;

type Callback = unsafe extern "C" fn(*mut c_void, bool, bool, *mut C_tensor) -> Status;
type Map<'a> = &'a mut dyn FnMut(Tensor, bool) -> Result<Tensor>;

unsafe extern "C" {
    fn tt_swap_recorder(next: Option<Callback>) -> Option<Callback>;
    fn tt_map_call(
        call: *const c_void,
        map: unsafe extern "C" fn(*mut c_void, *mut C_tensor, bool) -> Status,
        context: *mut c_void,
        out: &mut *mut c_void,
    ) -> Status;
    fn tt_run_call(call: *const c_void, shapes_only: bool, out: *mut *mut C_tensor) -> Status;
    fn tt_free_call(call: *mut c_void);
}

/// An operator with its arguments.
pub(crate) struct Call {
    raw: *mut c_void,
    /// It may draw from a random generator.
    pub random: bool,
    pub gives_one_tensor: bool,
}

// SAFETY: a call is never changed, and holds counted handles.
unsafe impl Send for Call {}
// SAFETY: as above.
unsafe impl Sync for Call {}

impl Call {
    /// The same call on what `map` makes of each tensor, which is told whether the call writes that.
    pub fn map(&self, mut map: impl FnMut(Tensor, bool) -> Result<Tensor>) -> Result<Self> {
        unsafe extern "C" fn one(map: *mut c_void, tensor: *mut C_tensor, written: bool) -> Status {
            // SAFETY: the bridge passes the closure below, and a handle of its own on a tensor.
            answer(|| unsafe {
                let new = (*map.cast::<Map<'_>>())(Tensor::clone_from_ptr(tensor), written)?;
                tt_rebind(tensor, new.as_ptr());
                Ok(())
            })
        }
        let (mut map, mut raw): (Map<'_>, _) = (&mut map, ptr::null_mut());
        // SAFETY: the call is live, and `map` outlives the bridge's use of it.
        check(unsafe { tt_map_call(self.raw, one, (&raw mut map).cast(), &mut raw) })?;
        Ok(Self { raw, ..*self })
    }

    /// Its first result.
    pub fn run(&self) -> Result<Tensor> {
        // SAFETY: the call is live, and the bridge writes a new tensor unless it fails.
        unsafe { new_tensor(|out| tt_run_call(self.raw, false, out)) }
    }

    /// A tensor with only the layout and the dtype of that, if libtorch can tell those without the values.
    pub fn foresee(&self) -> Option<Tensor> {
        // SAFETY: as in `run`.
        unsafe { new_tensor(|out| tt_run_call(self.raw, true, out)) }.ok()
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        // SAFETY: the call is owned, and freed only here.
        unsafe { tt_free_call(self.raw) }
    }
}

pub(crate) trait Recorder {
    /// The result of `call`, or `None` to have it run. Calls that only make a view are not shown.
    fn answer(call: &Call) -> Result<Option<Tensor>>;
}

/// Puts the thread's earlier recorder back when it is dropped.
pub(crate) struct Recording(Option<Callback>, PhantomData<*const ()>);

impl Recording {
    /// Makes `R` this thread's recorder.
    pub fn by<R: Recorder>() -> Self {
        unsafe extern "C" fn show<R: Recorder>(
            raw: *mut c_void,
            random: bool,
            gives_one_tensor: bool,
            result: *mut C_tensor,
        ) -> Status {
            answer(|| {
                let found = R::answer(&ManuallyDrop::new(Call { raw, random, gives_one_tensor }))?;
                // SAFETY: the bridge passes a handle of its own.
                found.inspect(|found| unsafe { tt_rebind(result, found.as_ptr()) });
                Ok(())
            })
        }
        // SAFETY: the bridge passes `show` a call that outlives it.
        Self(unsafe { tt_swap_recorder(Some(show::<R>)) }, PhantomData)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: the callback is one that the bridge had before.
        unsafe { tt_swap_recorder(self.0) };
    }
}
