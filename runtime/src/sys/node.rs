//! Autograd nodes whose backward pass is written in Rust. An undefined tensor stands for no gradient.

use std::ffi::c_void;
use std::sync::Mutex;

use tch::Tensor;
use torch_sys::C_tensor;

use super::{Status, answer, check};
use crate::error::Result;
use crate::locked::Locked;

#[derive(Clone, Copy)]
#[repr(C)]
struct List {
    tensors: *const *mut C_tensor,
    count: usize,
}
assert_layout!(List: 16, count: 8);

unsafe extern "C" {
    fn tt_attach_node(
        inputs: List,
        saved: List,
        outputs: List,
        state: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
        backward: unsafe extern "C" fn(*const c_void, List, List, List) -> Status,
    ) -> Status;
    fn tt_differentiate(outputs: List, gradients: List, inputs: List, results: List) -> Status;
    fn tt_each_leaf(
        root: *const C_tensor,
        visit: unsafe extern "C" fn(*mut c_void, *mut C_tensor),
        context: *mut c_void,
    ) -> Status;
    safe fn tt_next_node() -> u64;
    fn tt_call_before(
        tensors: List,
        first: u64,
        state: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
        call: unsafe extern "C" fn(*const c_void) -> Status,
    ) -> Status;
    pub(super) fn tt_rebind(handle: *mut C_tensor, tensor: *const C_tensor);
}

fn pointers<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<*mut C_tensor> {
    tensors.into_iter().map(|tensor| tensor.as_ptr().cast_mut()).collect()
}

impl List {
    fn of(pointers: &[*mut C_tensor]) -> Self {
        Self { tensors: pointers.as_ptr(), count: pointers.len() }
    }

    /// # Safety
    /// The list and its tensors must be live.
    unsafe fn each(self) -> impl Iterator<Item = *mut C_tensor> {
        // SAFETY: by the caller's guarantee.
        (0..self.count).map(move |index| unsafe { *self.tensors.add(index) })
    }
}

/// From the saved tensors and the outputs' gradients to those of the inputs.
type Rule = Mutex<Box<dyn Fn(Vec<Tensor>, Vec<Tensor>) -> Result<Vec<Tensor>> + Send>>;

/// Tensors on the elements of `outputs`, whose gradients reach `inputs` through `backward`. That gets the
/// `saved` tensors, which autograd checks for writes and frees, and then the gradients.
pub(crate) fn attach<'a>(
    inputs: impl IntoIterator<Item = &'a Tensor>,
    saved: impl IntoIterator<Item = &'a Tensor>,
    outputs: impl IntoIterator<Item = &'a Tensor>,
    backward: impl Fn(Vec<Tensor>, Vec<Tensor>) -> Result<Vec<Tensor>> + Send + 'static,
) -> Result<Vec<Tensor>> {
    unsafe extern "C" fn release(rule: *mut c_void) {
        // SAFETY: the bridge passes the pointer from `Box::into_raw` below, once.
        drop(unsafe { Box::from_raw(rule.cast::<Rule>()) });
    }
    let outputs = outputs.into_iter().map(Tensor::f_detach).collect::<Result<Vec<_>, _>>()?;
    let lists = [pointers(inputs), pointers(saved), pointers(&outputs)];
    let [inputs, saved, linked] = lists.each_ref().map(|list| List::of(list));
    let rule = Box::into_raw(Box::<Rule>::new(Mutex::new(Box::new(backward))));
    // SAFETY: the lists hold live tensors, and the bridge owns `rule` from here on.
    check(unsafe { tt_attach_node(inputs, saved, linked, rule.cast(), release, run_rule) })?;
    Ok(outputs)
}

/// # Safety
/// `rule` must be a live [`Rule`], and the lists must be live and used by nothing else.
unsafe extern "C" fn run_rule(
    rule: *const c_void,
    saved: List,
    gradients: List,
    results: List,
) -> Status {
    // SAFETY: by the caller's guarantee.
    answer(|| unsafe {
        let handles = |list: List| list.each().map(|one| Tensor::clone_from_ptr(one)).collect();
        let rule = (*rule.cast::<Rule>()).locked();
        let found = rule(handles(saved), handles(gradients))?;
        results.each().zip(found).for_each(|(to, one)| tt_rebind(to, one.as_ptr()));
        Ok(())
    })
}

pub(crate) type Hook = Box<dyn Fn() -> Result<()> + Send + Sync>;

/// The nodes that this thread records from some point on.
pub(crate) struct Since(u64);

impl Since {
    pub fn now() -> Self {
        Self(tt_next_node())
    }

    /// Has a backward pass call `hook` as it comes to each of those nodes that made one of `tensors`. That is
    /// before any hook that was added earlier.
    pub fn call_before(self, tensors: &[Tensor], hook: Hook) -> Result<()> {
        unsafe extern "C" fn release(hook: *mut c_void) {
            // SAFETY: the bridge passes the pointer from `Box::into_raw` below, once.
            drop(unsafe { Box::from_raw(hook.cast::<Hook>()) });
        }
        unsafe extern "C" fn call(hook: *const c_void) -> Status {
            // SAFETY: the bridge passes that pointer, before it releases it.
            answer(unsafe { &*hook.cast::<Hook>() })
        }
        let (tensors, hook) = (pointers(tensors), Box::into_raw(Box::new(hook)).cast());
        // SAFETY: the list holds live tensors, and the bridge owns `hook` from here on.
        check(unsafe { tt_call_before(List::of(&tensors), self.0, hook, release, call) })
    }
}

/// The gradients of `inputs`, given pairs of an output and its gradient. No leaf's own gradient changes.
/// If this thread is recording, the results can be differentiated in turn.
pub(crate) fn differentiate(pairs: &[(Tensor, Tensor)], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let results = Vec::from_iter(inputs.iter().map(|_| Tensor::new()));
    let (outputs, gradients) = (pairs.iter().map(|x| &x.0), pairs.iter().map(|x| &x.1));
    let lists = [pointers(outputs), pointers(gradients), pointers(inputs), pointers(&results)];
    let [outputs, gradients, inputs, found] = lists.each_ref().map(|list| List::of(list));
    if !pairs.is_empty() {
        // SAFETY: the lists hold live tensors, and nothing else has the handles in `results`.
        check(unsafe { tt_differentiate(outputs, gradients, inputs, found) })?;
    }
    Ok(results)
}

/// The leaves that a backward pass from `root` reaches.
pub(crate) fn leaves(root: &Tensor) -> Result<Vec<Tensor>> {
    unsafe extern "C" fn push(found: *mut c_void, leaf: *mut C_tensor) {
        // SAFETY: the bridge passes the vector below, and a live tensor.
        unsafe { (*found.cast::<Vec<Tensor>>()).push(Tensor::clone_from_ptr(leaf)) }
    }
    let mut found = Vec::new();
    // SAFETY: the tensor is live, and `found` outlives the call.
    check(unsafe { tt_each_leaf(root.as_ptr(), push, (&raw mut found).cast()) })?;
    Ok(found)
}
