//! Shows each of a thread's libtorch operations to a function, before it runs.

use std::ffi::{CStr, c_char};
use std::{marker::PhantomData, slice};

use super::inspect::Id;

type Callback = unsafe extern "C" fn(*const c_char, bool, *const Id, usize);

unsafe extern "C" {
    fn tt_swap_observer(next: Option<Callback>) -> Option<Callback>;
}

/// An operation that is about to run. Those that it calls in turn are shown too.
pub(crate) struct Operation<'a> {
    /// Such as `aten::add`.
    pub name: &'a [u8],
    /// It may draw from a random generator.
    pub random: bool,
    /// Those of its arguments, but for one that it only makes a view of.
    pub storages: &'a [Id],
}

pub(crate) trait Observer {
    /// A panic here ends the process, since it cannot unwind through libtorch.
    fn before(operation: &Operation<'_>);
}

/// Puts the thread's earlier observer back when it is dropped.
pub(crate) struct Observing(Option<Callback>, PhantomData<*const ()>);

impl Observing {
    /// Makes `O` this thread's observer.
    pub fn by<O: Observer>() -> Self {
        // SAFETY: the bridge passes `call` what it asks for.
        Self(unsafe { tt_swap_observer(Some(call::<O>)) }, PhantomData)
    }
}

impl Drop for Observing {
    fn drop(&mut self) {
        // SAFETY: the callback is one that the bridge had before.
        unsafe { tt_swap_observer(self.0) };
    }
}

/// # Safety
/// `name` must be a C string, and `storages` must point to `count` values and not be null.
unsafe extern "C" fn call<O: Observer>(
    name: *const c_char,
    random: bool,
    storages: *const Id,
    count: usize,
) {
    // SAFETY: by the caller's guarantee.
    let (name, storages) =
        unsafe { (CStr::from_ptr(name).to_bytes(), slice::from_raw_parts(storages, count)) };
    O::before(&Operation { name, random, storages });
}
