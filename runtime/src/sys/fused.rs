//! libtorch's fused optimizer kernels. They walk raw memory and check almost nothing, so they get
//! only what [`Checked::new`] has checked.

use std::{marker::PhantomData, ops::Range};

use tch::Kind;
use torch_sys::C_tensor;

use super::inspect::{Id, TensorMeta};
use super::{Status, check, number, threads};
use crate::device::AnyDevice;
use crate::error::Result;

unsafe extern "C" {
    fn tt_fused_step(
        rule: *const Hyperparameters,
        step: i64,
        counter: *const C_tensor,
        rows: *const KernelOperands,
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
pub(crate) struct Hyperparameters {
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
assert_layout!(Hyperparameters: 64, beta1: 16, eps: 32, dampening: 48, method: 56, nesterov: 57);

impl Hyperparameters {
    /// How many tensors of state the rule keeps for a parameter.
    pub fn buffers(&self) -> usize {
        if self.method == Method::Sgd { usize::from(self.momentum != 0.0) } else { 2 }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct KernelOperands {
    tensors: [Id; 4],
    elements: usize,
}
assert_layout!(KernelOperands: 40, elements: 32);

/// A parameter, its gradient and its state, which the kernel can take as they are.
#[derive(Clone, Copy)]
pub(crate) struct Checked<'a> {
    row: KernelOperands,
    buffers: usize,
    kind: Kind,
    device: AnyDevice,
    tensors: PhantomData<&'a tch::Tensor>,
}

impl<'a> Checked<'a> {
    /// `None` unless the tensors are plain runs of `f32` or `f64` that agree in length, dtype and
    /// device, and suit `rule`.
    pub fn new<'f>(
        tensors: impl Iterator<Item = &'f TensorMeta<'a>> + Clone,
        rule: &Hyperparameters,
    ) -> Option<Self>
    where
        'a: 'f,
    {
        let first = tensors.clone().next()?;
        let (kind, device, buffers) = (first.kind().ok()?, first.device().ok()?, rule.buffers());
        let fits = |meta: &TensorMeta<'_>| {
            meta.contiguous
                && (meta.elements, meta.scalar_type, meta.device)
                    == (first.elements, first.scalar_type, first.device)
                && (meta.offset + meta.elements) * kind.elt_size_in_bytes() as i64
                    <= meta.storage_bytes
        };
        let usable = tensors.clone().count() == 2 + buffers
            && matches!(kind, Kind::Float | Kind::Double)
            && tensors.clone().all(fits);
        let mut ids = tensors.map(|meta| meta.id);
        let ids = std::array::from_fn(|_| ids.next().unwrap_or(0));
        let row = KernelOperands { tensors: ids, elements: first.elements as usize };
        usable.then_some(Self { row, buffers, kind, device, tensors: PhantomData })
    }
}

/// The number of a step, counted from 1, also as a tensor on the device that takes it.
pub(crate) struct StepNumber {
    pub step: i64,
    device: AnyDevice,
    tensor: tch::Tensor,
}

impl StepNumber {
    pub fn new(step: i64, device: AnyDevice) -> Result<Self> {
        Ok(Self {
            step,
            device,
            tensor: number::full(&[], step.into(), (Kind::Float, device.into()))?,
        })
    }
}

/// Parameters of one dtype on one device that take the same step.
pub(crate) struct TensorLists<'a> {
    rule: Hyperparameters,
    first: Option<Checked<'a>>,
    rows: Vec<KernelOperands>,
}

impl<'a> TensorLists<'a> {
    pub fn new(rule: Hyperparameters) -> Self {
        Self { rule, first: None, rows: Vec::new() }
    }

    /// Adds a parameter. The caller keeps parameters that overlap in separate batches.
    pub fn push(&mut self, checked: Checked<'a>) {
        let first = self.first.get_or_insert(checked);
        assert!(
            (checked.buffers, checked.kind, checked.device)
                == (self.rule.buffers(), first.kind, first.device)
        );
        self.rows.push(checked.row);
    }

    /// Updates the parameters and their state in place, and marks the parameters as written. It
    /// allocates nothing on a card.
    pub fn run(self, &StepNumber { step, device, tensor: ref counter }: &StepNumber) -> Result<()> {
        let Self { rule, first, rows } = self;
        assert!(first.is_none_or(|first| first.device == device));
        let call = |rows: &[KernelOperands], counter: &tch::Tensor| {
            if rows.is_empty() {
                return Ok(());
            }
            // SAFETY: `Checked::new` and `push` checked that each row has as many tensors as `rule` needs, and that
            // they are runs of one length, dtype and device within their storages. `'a` keeps them alive.
            check(unsafe {
                tt_fused_step(&rule, step, counter.as_ptr(), rows.as_ptr(), rows.len())
            })
        };
        let (small, large): (Vec<KernelOperands>, Vec<KernelOperands>) =
            rows.into_iter().partition(|row| device.is_cpu() && row.elements < LARGE);
        call(&large, counter)?;
        let mut cost = 0;
        let tasks = small.chunk_by(|row, _| {
            cost = if cost < TASK { cost + row.elements + OVERHEAD } else { 0 };
            cost > 0
        });
        let mut tasks: Vec<&[KernelOperands]> = tasks.collect();
        // A lone task would run outside the pool, where each of its tensors wakes the threads anew.
        if tasks.len() == 1 && small.len() > 2 {
            tasks = small.chunks(small.len().div_ceil(2)).collect();
        }
        // A counter each, since threads that share one fight over its reference count.
        threads::for_each(tasks, |rows, _: &mut ()| {
            call(rows, &StepNumber::new(step, device)?.tensor)
        })
    }
}

impl TensorMeta<'_> {
    /// The addresses from a strided tensor's first element to the end of its last.
    pub fn addresses(&self) -> Result<Range<usize>> {
        let reach =
            self.sizes().iter().zip(self.strides()).map(|(size, stride)| (size - 1) * stride);
        let elements = if self.elements == 0 { 0 } else { 1 + reach.sum::<i64>() as usize };
        Ok(self.data.addr()..self.data.addr() + elements * self.kind()?.elt_size_in_bytes())
    }
}
