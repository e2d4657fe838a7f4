//! Steps 16-bit parameters as if they were `f32`.
//!
//! Most updates are too small to change such a weight. So its state has a remainder: what rounding
//! took from the `f32` value. The two are added for each step, a chunk at a time. A whole `f32` copy
//! would go stale when something else writes the weight; a remainder is dropped once it would change
//! the weight that it is added to.

use smallvec::SmallVec;
use tch::{Kind, Tensor};

use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::fused::{Checked, Hyperparameters, StepNumber, TensorLists};
use crate::sys::inspect::{TensorMeta, inspect};
use crate::sys::stream::queue_copies;
use crate::sys::{number, remainders, threads};
use crate::transfer::chunk::{self, Chunk, Window};

/// How many elements a chunk has: on the host, few enough to stay in the cache.
const HOST_CHUNK: usize = 1 << 16;
const GPU_CHUNK: usize = 1 << 22;

/// A parameter, its gradient and its state, each as a vector of its elements in one order.
pub(super) type Vectors = SmallVec<Tensor, 5>;

/// Updates parameters from vectors that suit the kernel.
pub(super) fn run_fused<'a>(
    rows: impl Iterator<Item = &'a [tch::Tensor]>,
    rule: Hyperparameters,
    step: &StepNumber,
) -> Result<()> {
    let mut batch = TensorLists::new(rule);
    for row in rows {
        let meta = row.iter().map(inspect).collect::<Result<SmallVec<_, 4>>>()?;
        batch.push(Checked::new(meta.iter(), &rule).expect("the vectors suit the kernel"));
    }
    batch.run(step)
}

pub(super) fn is_narrow(kind: Kind) -> bool {
    matches!(kind, Kind::Half | Kind::BFloat16)
}

/// [`Scratch::update`] for the host, where a remainder becomes the `f32` weight in place.
pub(super) fn update_on_host(
    parameters: &[&Vectors],
    kind: Kind,
    rule: Hyperparameters,
    step: i64,
) -> Result<()> {
    let all = parameters.iter().flat_map(|vectors| vectors.iter().map(inspect));
    let all = all.collect::<Result<Vec<_>>>()?;
    let rows = Vec::from_iter(all.chunks(3 + rule.buffers()));
    let chunks = chunk::cut(parameters.iter().map(|vectors| &vectors[0]), HOST_CHUNK);
    threads::for_each(chunks, |chunk, scratch: &mut Option<(Tensor, StepNumber)>| {
        if scratch.is_none() {
            let gradients = Tensor::f_empty([HOST_CHUNK as i64], tch::kind::FLOAT_CPU)?;
            *scratch = Some((gradients, StepNumber::new(step, AnyDevice::Cpu(0))?));
        }
        let (scratch, step) = scratch.as_ref().expect("it has been made");
        let (wide, mut kernel_rows, mut ends) = (inspect(scratch)?, Vec::new(), Vec::new());
        for Window { vector, elements, at } in &chunk.windows {
            let [weight, gradient, state @ .., remainder] = rows[*vector] else {
                unreachable!("there are three at least")
            };
            let part = |width| elements.start * width..elements.end * width;
            let (weights, values) =
                (weight.bytes()?.slice(part(2)), remainder.bytes()?.slice(part(4)));
            let gradients = [gradient.bytes()?.slice(part(2)), wide.bytes()?.split_at(at * 4).1];
            remainders::widen(kind, [weights, values, gradients[0], gradients[1]])?;
            ends.push((weights, values));
            let windows = [(remainder, elements.start), (&wide, *at)].into_iter();
            let windows = windows.chain(state.iter().map(|buffer| (buffer, elements.start)));
            let window = |(all, start): (&TensorMeta<'_>, usize)| {
                all.alias(Kind::Float, all.offset as usize + start, elements.len())
            };
            kernel_rows.push(windows.map(window).collect::<Result<Vectors>>()?);
        }
        run_fused(kernel_rows.iter().map(|row| &row[..]), rule, step)?;
        ends.into_iter().try_for_each(|(weights, values)| remainders::narrow(kind, weights, values))
    })
}

/// Vectors for one chunk on a GPU: `f32` weights, gradients and remainders, two in 16 bits, and a mask.
pub(super) struct Scratch([Tensor; 6]);

impl Scratch {
    /// Room to step on `elements` of this dtype and device.
    pub fn new(elements: usize, (kind, device): (Kind, AnyDevice)) -> Result<Self> {
        let length = elements.min(GPU_CHUNK) as i64;
        let empty = |kind| Tensor::f_empty([length], (kind, device.into()));
        let wide = || empty(Kind::Float);
        Ok(Self([wide()?, wide()?, wide()?, empty(kind)?, empty(kind)?, empty(Kind::Bool)?]))
    }

    /// Each of `parameters` has its weights, its gradient, the kernel's state and then its remainder.
    pub fn update(
        &self,
        parameters: &[&Vectors],
        rule: Hyperparameters,
        step: &StepNumber,
    ) -> Result<()> {
        let column = |index: usize| {
            Vec::from_iter(parameters.iter().map(|vectors| vectors[index].shallow_clone()))
        };
        let columns: Vec<_> = (0..3 + rule.buffers()).map(column).collect();
        let chunks = chunk::cut(&columns[0], self.0[0].numel());
        chunks.iter().try_for_each(|chunk| self.update_chunk(chunk, &columns, rule, step))
    }

    fn update_chunk(
        &self,
        chunk: &Chunk,
        columns: &[Vec<Tensor>],
        rule: Hyperparameters,
        step: &StepNumber,
    ) -> Result<()> {
        let [weights, gradients, state @ .., remainders] = columns else {
            unreachable!("there are three at least")
        };
        let start = |index: usize| {
            inspect(&self.0[index]).and_then(|all| all.alias(all.kind()?, 0, chunk.len))
        };
        let (mut wide, gradient, mut remainder) = (start(0)?, start(1)?, start(2)?);
        let (mut narrow, mut rounded, stale) = (start(3)?, start(4)?, start(5)?);
        let copy = |to: Vec<Tensor>, from: Vec<Tensor>| {
            queue_copies(&Vec::from_iter(to.into_iter().zip(from)))
        };
        for (scratch, column) in
            [(&narrow, weights), (&gradient, gradients), (&remainder, remainders)]
        {
            copy(chunk.split(scratch)?, chunk.windows_of(column)?)?;
        }

        wide.f_copy_(&narrow)?;
        rounded.f_copy_(&wide.f_add_(&remainder)?)?;
        drop(rounded.f_ne_tensor_out(&stale, &narrow)?);
        drop(number::masked_fill_in_place(&remainder, &stale, 0.into())?);
        wide.f_copy_(&narrow)?;
        drop(wide.f_add_(&remainder)?);

        let mut windows =
            vec![chunk.split(&wide)?.into_iter(), chunk.split(&gradient)?.into_iter()];
        for column in state {
            windows.push(chunk.windows_of(column)?.into_iter());
        }
        let row = |_| windows.iter_mut().flat_map(Iterator::next).collect();
        let rows: Vec<Vectors> = chunk.windows.iter().map(row).collect();
        run_fused(rows.iter().map(|row| &row[..]), rule, step)?;

        narrow.f_copy_(&wide)?;
        remainder.f_copy_(&narrow)?;
        drop(wide.f_sub_out(&remainder, &remainder)?);
        copy(chunk.windows_of(weights)?, chunk.split(&narrow)?)?;
        copy(chunk.windows_of(remainders)?, chunk.split(&remainder)?)
    }
}
