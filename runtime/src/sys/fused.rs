//! libtorch's fused optimizer kernels. They walk raw memory and check almost nothing, so they get
//! only what [`Checked::new`] has checked.

use std::{cell::Cell, marker::PhantomData, mem::MaybeUninit, ops::Range};

use tch::Kind;
use torch_sys::C_tensor;

use super::inspect::{Facts, Id, inspect};
use super::{Status, check, number, threads};
use crate::device::AnyDevice;
use crate::error::Result;

unsafe extern "C" {
    fn tt_inspect_gradient(tensor: *const C_tensor, facts: *mut Facts<'_>) -> Status;
    fn tt_fused_step(
        rule: *const Rule,
        step: i64,
        counter: *const C_tensor,
        rows: *const Row,
        count: usize,
    ) -> Status;
}

/// From this many elements on, a host tensor is worth all the threads. The kernels would wake them
/// for any tensor, which takes longer than updating a small one.
const LARGE: usize = 1 << 17;

/// About how many elements of small tensors a thread takes at a time.
const TASK: usize = 1 << 16;

/// What starting on a tensor costs, in elements.
const OVERHEAD: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Method {
    Sgd,
    Adam,
    AdamW,
}

/// An update rule, with PyTorch's names for its settings. Each method reads only its own.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub(crate) struct Rule {
    pub lr: f64,
    pub weight_decay: f64,
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    pub momentum: f64,
    pub dampening: f64,
    pub method: Method,
    pub nesterov: bool,
}

impl Rule {
    /// How many tensors of state the rule keeps for a parameter.
    pub fn buffers(&self) -> usize {
        if self.method == Method::Sgd { usize::from(self.momentum != 0.0) } else { 2 }
    }

    /// The dtype in which the kernel must be given tensors of `kind`. In libtorch 2.11, the CPU's
    /// SGD leaves most elements of a 16-bit parameter as they were.
    pub fn working_kind(&self, kind: Kind, device: AnyDevice) -> Kind {
        let narrow = matches!(kind, Kind::Half | Kind::BFloat16);
        if narrow && self.method == Method::Sgd && device.is_cpu() { Kind::Float } else { kind }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Row {
    tensors: [Id; 4],
    elements: usize,
}

/// A parameter, its gradient and its state, which the kernel can take as they are.
#[derive(Clone, Copy)]
pub(crate) struct Checked<'a> {
    row: Row,
    buffers: usize,
    pub kind: Kind,
    pub device: AnyDevice,
    tensors: PhantomData<&'a tch::Tensor>,
}

impl<'a> Checked<'a> {
    /// `None` unless the tensors are plain runs that agree in length, dtype and device, and suit `rule`.
    pub fn new(tensors: &[Facts<'a>], rule: &Rule) -> Option<Self> {
        let first = &tensors[0];
        let (kind, device, buffers) = (first.kind().ok()?, first.device().ok()?, rule.buffers());
        let fits = |facts: &Facts<'_>| {
            facts.contiguous
                && (facts.elements, facts.scalar_type, facts.device)
                    == (first.elements, first.scalar_type, first.device)
                && (facts.offset + facts.elements) * kind.elt_size_in_bytes() as i64
                    <= facts.storage_bytes
        };
        let usable = tensors.len() == 2 + buffers
            && rule.working_kind(kind, device) == kind
            && tensors.iter().all(fits);
        let ids = std::array::from_fn(|i| tensors.get(i).map_or(0, |facts| facts.id));
        let row = Row { tensors: ids, elements: first.elements as usize };
        usable.then_some(Self { row, buffers, kind, device, tensors: PhantomData })
    }
}

/// Parameters of one dtype on one device that take the same step.
pub(crate) struct Batch<'a> {
    rule: Rule,
    step: i64,
    like: Checked<'a>,
    rows: Vec<Row>,
    /// The step's number, on the parameters' device.
    counter: tch::Tensor,
}

impl<'a> Batch<'a> {
    /// An empty batch for parameters `like` this one, and step number `step`, counted from 1.
    /// Running it allocates nothing more on a card.
    pub fn new(rule: Rule, step: i64, like: Checked<'a>) -> Result<Self> {
        Ok(Self { rule, step, like, rows: Vec::new(), counter: step_tensor(step, like.device)? })
    }

    /// Adds a parameter. The caller keeps parameters that overlap in separate batches.
    pub fn push(&mut self, Checked { row, buffers, kind, device, .. }: Checked<'a>) {
        assert!((buffers, kind, device) == (self.rule.buffers(), self.like.kind, self.like.device));
        self.rows.push(row);
    }

    /// Updates the parameters and their state in place, and marks the parameters as written.
    pub fn run(self) -> Result<()> {
        let Self { rule, step, like: Checked { device, .. }, rows, counter } = self;
        let call = |rows: &[Row], counter: &tch::Tensor| {
            if rows.is_empty() {
                return Ok(());
            }
            // SAFETY: `Checked::new` and `push` checked that each row has as many tensors as `rule` needs, and that
            // they are runs of one length, dtype and device within their storages. `'a` keeps them alive.
            check(unsafe {
                tt_fused_step(&rule, step, counter.as_ptr(), rows.as_ptr(), rows.len())
            })
        };
        let (small, large): (Vec<Row>, Vec<Row>) =
            rows.into_iter().partition(|row| device.is_cpu() && row.elements < LARGE);
        call(&large, &counter)?;
        let mut cost = 0;
        let tasks = small.chunk_by(|row, _| {
            cost = if cost < TASK { cost + row.elements + OVERHEAD } else { 0 };
            cost > 0
        });
        let mut tasks: Vec<&[Row]> = tasks.collect();
        // A lone task would run outside the pool, where each of its tensors wakes the threads anew.
        if tasks.len() == 1 && small.len() > 2 {
            tasks = small.chunks(small.len().div_ceil(2)).collect();
        }
        // A counter each, since threads that share one fight over its reference count.
        threads::for_each(tasks, |rows, _: &mut ()| call(rows, &step_tensor(step, device)?))
    }
}

fn step_tensor(step: i64, device: AnyDevice) -> Result<tch::Tensor> {
    number::full(&[], step.into(), (Kind::Float, device.into()))
}

impl Facts<'_> {
    /// The addresses from a strided tensor's first element to the end of its last.
    pub fn addresses(&self) -> Result<Range<usize>> {
        let reach =
            self.sizes().iter().zip(self.strides()).map(|(size, stride)| (size - 1) * stride);
        let elements = if self.elements == 0 { 0 } else { 1 + reach.sum::<i64>() as usize };
        Ok(self.data.addr()..self.data.addr() + elements * self.kind()?.elt_size_in_bytes())
    }
}

/// The one element of an `i64` tensor on the host, to read and write without calling libtorch.
///
/// The caller has the tensor's owner by `&mut`, and reads none of it through libtorch meanwhile.
pub(crate) fn counter(tensor: &tch::Tensor) -> Result<&Cell<i64>> {
    let facts = inspect(tensor)?;
    let element = facts.data.cast::<Cell<i64>>();
    assert!(facts.kind()? == Kind::Int64 && facts.host_bytes()?.len() == 8 && element.is_aligned());
    // SAFETY: as asserted, it points to an aligned `i64` in the borrowed tensor's storage.
    Ok(unsafe { &*element })
}

/// As [`inspect`], for the gradient of a leaf, without making a handle on it.
///
/// The caller has the model by `&mut`, and replaces no gradient while it uses the result.
pub(crate) fn inspect_gradient(leaf: &tch::Tensor) -> Result<Facts<'_>> {
    let mut facts = MaybeUninit::uninit();
    // SAFETY: the pointer is to a live tensor, and the bridge initialises all of `facts`.
    unsafe {
        check(tt_inspect_gradient(leaf.as_ptr(), facts.as_mut_ptr()))?;
        Ok(facts.assume_init())
    }
}
