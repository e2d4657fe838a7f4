//! libtorch's fused optimizer kernels. They walk raw memory and check almost nothing, so they get
//! only what [`Batch::push`] has checked.

use std::{marker::PhantomData, ops::Range};

use tch::Kind;
use torch_sys::C_tensor;

use super::inspect::{Facts, Id, scalar_type};
use super::{RawDevice, Status, check, threads};
use crate::device::AnyDevice;
use crate::error::Result;

unsafe extern "C" {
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

/// Parameters of one dtype on one device that take the same step.
pub(crate) struct Batch<'a> {
    rule: Rule,
    step: i64,
    kind: Kind,
    device: AnyDevice,
    /// The dtype and the device as libtorch reports them.
    expected: (i8, RawDevice),
    rows: Vec<Row>,
    tensors: PhantomData<&'a tch::Tensor>,
}

impl<'a> Batch<'a> {
    /// An empty batch for step number `step`, counted from 1.
    pub fn new(rule: Rule, step: i64, kind: Kind, device: AnyDevice) -> Result<Self> {
        let expected = (scalar_type(kind), RawDevice::new(device)?);
        Ok(Self { rule, step, kind, device, expected, rows: Vec::new(), tensors: PhantomData })
    }

    /// Adds a parameter, its gradient and its state if the kernel can take them as they are, and
    /// says whether it did. The caller keeps parameters that overlap in separate batches.
    #[must_use]
    pub fn push(&mut self, tensors: &[Facts<'a>]) -> bool {
        let elements = tensors[0].elements;
        let fits = |facts: &Facts<'_>| {
            facts.contiguous
                && facts.elements == elements
                && (facts.scalar_type, facts.device) == self.expected
                && (facts.offset + elements) * self.kind.elt_size_in_bytes() as i64
                    <= facts.storage_bytes
        };
        let usable = tensors.len() == 2 + self.rule.buffers()
            && self.rule.working_kind(self.kind, self.device) == self.kind
            && tensors.iter().all(fits);
        if usable {
            let tensors = std::array::from_fn(|i| tensors.get(i).map_or(0, |facts| facts.id));
            self.rows.push(Row { tensors, elements: elements as usize });
        }
        usable
    }

    /// Updates the parameters and their state in place, and marks the parameters as written.
    pub fn run(self) -> Result<()> {
        let Self { rule, step, device, rows, .. } = self;
        let counter = || tch::Tensor::f_scalar_tensor(step, (Kind::Float, device.into()));
        let call = |rows: &[Row], counter: &tch::Tensor| {
            if rows.is_empty() {
                return Ok(());
            }
            // SAFETY: `push` checked that each row has as many tensors as `rule` needs, and that
            // they are runs of one length, dtype and device within their storages. `'a` keeps them alive.
            check(unsafe {
                tt_fused_step(&rule, step, counter.as_ptr(), rows.as_ptr(), rows.len())
            })
        };
        let (small, large): (Vec<Row>, Vec<Row>) =
            rows.into_iter().partition(|row| device.is_cpu() && row.elements < LARGE);
        if !large.is_empty() {
            call(&large, &counter()?)?;
        }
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
        threads::for_each(tasks, |rows, _: &mut ()| call(rows, &counter()?))
    }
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
