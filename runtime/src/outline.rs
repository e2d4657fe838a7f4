//! Constructs a model with no memory behind it.
//!
//! Its tensors are [hollow](crate::sys::hollow), and the origin of each is the call that would have made it.

use std::cell::Cell;
use std::mem::DropGuard;
use std::sync::Arc;

use tch::Tensor;

use crate::error::Result;
use crate::sys::call::{Call, Recorder, Recording};
use crate::sys::hollow::{self, Origin};
use crate::sys::inspect::{Dims, inspect};
use crate::sys::{autograd, generator};

/// A tensor whose values would take more calls than this is computed at once.
const MOST_STEPS: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Outside,
    Outlining,
    /// In a typed constructor. Raw tch makes a tensor from data by writing to one of zeros, so its own
    /// need memory.
    Making,
}

thread_local! {
    static STATE: Cell<State> = const { Cell::new(State::Outside) };
}

fn in_state<R>(state: State, body: impl FnOnce() -> R) -> R {
    let _before = DropGuard::new(STATE.replace(state), |before| STATE.set(before));
    body()
}

/// Runs `construct` so that the tensors that it makes on the CPU take no memory, whatever their size.
///
/// Such a model can be counted, summarised, frozen and [planned](crate::Plan). A load reads nothing, and
/// leaves its weights resting in the file. They get memory when a plan is applied, or in a move.
///
/// ```
/// use typetorch::{nn::Linear, prelude::*};
///
/// let model = outline(|| Linear::<1_000_000, 1_000_000, Cpu>::new(Cpu));
/// assert_eq!(model.parameter_count(), 1_000_001_000_000);
/// ```
///
/// A tensor that no file replaces gets the values that its constructor computes. Its random numbers follow
/// from the seed, but are not those that it would have outside an outline.
#[doc(alias("meta", "init_empty_weights", "deferred_init"))]
pub fn outline<M>(construct: impl FnOnce() -> M) -> M {
    let _recording = Recording::by::<Outliner>();
    in_state(State::Outlining, construct)
}

#[inline]
pub(crate) fn is_outlining() -> bool {
    STATE.get() != State::Outside
}

/// Runs `make`, which makes a tensor from no other. In an outline that is hollow.
#[inline]
pub(crate) fn making<R>(make: impl FnOnce() -> R) -> R {
    if is_outlining() { in_state(State::Making, make) } else { make() }
}

/// [`hollow::readable`], but in an outline, where operations take hollow tensors as they are.
pub(crate) fn readable(tensor: &Tensor) -> Result<Tensor> {
    if is_outlining() { Ok(tensor.shallow_clone()) } else { hollow::readable(tensor) }
}

/// The same for [`hollow::wake`].
pub(crate) fn make_writable(tensor: &Tensor) -> Result<()> {
    if is_outlining() { Ok(()) } else { hollow::wake(tensor) }
}

struct Outliner;

impl Recorder for Outliner {
    fn answer(call: &Call) -> Result<Option<Tensor>> {
        let (mut tensors, mut steps) = (Vec::new(), 0);
        call.map(|tensor, written| {
            steps += inspect(&tensor)?.origin().map_or(0, |origin| origin.steps());
            tensors.push((tensor.shallow_clone(), written));
            Ok(tensor)
        })?;
        if steps == 0 && STATE.get() != State::Making {
            return Ok(None);
        }
        if call.gives_one_tensor
            && steps < MOST_STEPS
            && let Some(result) = record(call, &tensors, steps + 1)?
        {
            return Ok(Some(result));
        }
        tensors.iter().try_for_each(|(tensor, _)| hollow::wake(tensor)).map(|()| None)
    }
}

/// The hollow result of `call`, if it can have one. `tensors` has its arguments, and whether it writes each.
fn record(call: &Call, tensors: &[(Tensor, bool)], steps: usize) -> Result<Option<Tensor>> {
    let origin = |strides| -> Result<Arc<dyn Origin>> {
        let seed = call.random.then(generator::draw_seed).transpose()?;
        let call = call.map(|tensor, _| hollow::snapshot(&tensor))?;
        Ok(Arc::new(Recorded { call, seed, strides, steps }))
    };
    match tensors.iter().rposition(|&(_, written)| written) {
        Some(0) if inspect(&tensors[0].0)?.hollow => {
            let written = &tensors[0].0;
            inspect(written)?.set_origin(origin(None)?);
            autograd::mark_written(written).map(|()| Some(written.shallow_clone()))
        }
        Some(_) => Ok(None),
        None => {
            let Some(layout) = call.foresee() else { return Ok(None) };
            let like = inspect(&layout)?;
            if !like.dense || like.elements == 0 {
                return Ok(None);
            }
            hollow::new(&like, like.kind()?, origin(Some(like.strides().into()))?).map(Some)
        }
    }
}

struct Recorded {
    call: Call,
    /// It has a seed of its own, so that it gives the same values whenever it runs.
    seed: Option<u64>,
    /// Those of its result, or `None` if that is its first argument.
    strides: Option<Dims>,
    steps: usize,
}

impl Origin for Recorded {
    fn values(&self) -> Result<Tensor> {
        let call = self.call.map(|tensor, _| hollow::readable(&tensor))?;
        let result = match self.seed {
            Some(seed) => generator::with_own(seed, || call.run())?,
            None => call.run(),
        }?;
        let meta = inspect(&result)?;
        match &self.strides {
            Some(strides) if (meta.strides(), meta.offset) != (strides, 0) => {
                let place = (meta.kind()?, tch::Device::Cpu);
                let mut laid_out = Tensor::f_empty_strided(meta.sizes(), &strides[..], place)?;
                Ok(laid_out.f_copy_(&result).map(|()| laid_out)?)
            }
            _ => Ok(result),
        }
    }

    // A draw that takes no other tensor's values: a weight's usual start.
    fn fingerprint(&self) -> Option<u64> {
        self.seed.filter(|_| self.steps <= 2)
    }

    fn steps(&self) -> usize {
        self.steps
    }
}
