//! Hands parameters to the fused kernels, in few batches.
//!
//! [`Updates::add`] allocates all that a step needs on a card, so that running out of memory there
//! changes nothing.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tch::Kind;

use super::widened::{self, Scratch, Vectors, run_fused};
use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::autograd::mark_written;
use crate::sys::fused::{Checked, Hyperparameters, StepNumber, TensorLists};
use crate::sys::inspect::TensorMeta;

/// A parameter, its gradient and its state.
pub(super) type Operands<'a> = SmallVec<(&'a tch::Tensor, TensorMeta<'a>), 5>;

/// Parameters of one dtype on one device that take the same step.
struct KernelCall<'a> {
    rule: Hyperparameters,
    step: StepNumber,
    place: (Kind, AnyDevice),
    /// Those that the kernel takes as they are.
    direct: TensorLists<'a>,
    others: Vec<Member>,
}

/// A parameter that the kernel cannot take as it is.
struct Member {
    operands: Vectors,
    vectors: Vectors,
    /// The vectors are copies, since the operands have gaps or unlike strides.
    copied: bool,
}

#[derive(Default)]
pub(super) struct Updates<'a> {
    groups: Vec<KernelCall<'a>>,
    positions: FxHashMap<(usize, i64, Kind, AnyDevice), usize>,
}

impl<'a> Updates<'a> {
    /// Adds a parameter, with its rule and that rule's position. One that `overlaps` another is
    /// updated apart from all others.
    pub fn add(
        &mut self,
        operands: &Operands<'a>,
        (position, rule): (usize, Hyperparameters),
        step: i64,
        overlaps: bool,
    ) -> Result<()> {
        let meta = &operands[0].1;
        if meta.elements == 0 {
            return Ok(());
        }
        let (kind, device, next) = (meta.kind()?, meta.device()?, self.groups.len());
        let group = match self.positions.entry((position, step, kind, device)) {
            _ if overlaps => next,
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(next),
        };
        if group == next {
            let (step, direct) = (StepNumber::new(step, device)?, TensorLists::new(rule));
            self.groups.push(KernelCall {
                rule,
                step,
                place: (kind, device),
                direct,
                others: Vec::new(),
            });
        }
        match Checked::new(operands.iter().map(|(_, meta)| meta), &rule) {
            Some(checked) => self.groups[group].direct.push(checked),
            None => self.groups[group].others.push(Member::new(operands)?),
        }
        Ok(())
    }

    pub fn run(self) -> Result<()> {
        let mut sizes = FxHashMap::<_, usize>::default();
        for group in
            self.groups.iter().filter(|x| widened::is_narrow(x.place.0) && !x.place.1.is_cpu())
        {
            let elements = group.others.iter().map(|member| member.vectors[0].numel());
            *sizes.entry(group.place).or_default() += elements.sum::<usize>();
        }
        let scratch =
            sizes.into_iter().map(|(place, elements)| Ok((place, Scratch::new(elements, place)?)));
        let scratch = scratch.collect::<Result<FxHashMap<_, _>>>()?;

        for KernelCall { rule, step, place, direct, others } in self.groups {
            direct.run(&step)?;
            others.iter().try_for_each(Member::copy_in)?;
            let vectors: Vec<_> = others.iter().map(|member| &member.vectors).collect();
            match scratch.get(&place) {
                Some(scratch) => scratch.update(&vectors, rule, &step)?,
                None if widened::is_narrow(place.0) => {
                    widened::update_on_host(&vectors, place.0, rule, step.step)?
                }
                None => run_fused(vectors.iter().map(|vectors| &vectors[..]), rule, &step)?,
            }
            others.iter().try_for_each(Member::copy_out)?;
        }
        Ok(())
    }
}

impl Member {
    fn new(operands: &Operands<'_>) -> Result<Self> {
        let first = &operands[0].1;
        // Tensors that are all laid out alike, as in channels-last, can be updated as vectors.
        let all_contiguous = operands.iter().all(|(_, meta)| meta.contiguous);
        let alike = all_contiguous
            || operands.iter().all(|(_, meta)| meta.dense && meta.strides() == first.strides());
        let vector = |(_, meta): &(_, TensorMeta<'_>)| match alike {
            true => meta.flat(),
            false => {
                Ok(tch::Tensor::f_empty([meta.elements], (meta.kind()?, meta.device()?.into()))?)
            }
        };
        let handle = |(tensor, meta): &(&tch::Tensor, TensorMeta<'_>)| match meta.strided {
            true => Ok(tensor.shallow_clone()),
            false => tensor.f_to_dense(None, false),
        };
        Ok(Self {
            operands: operands.iter().map(handle).collect::<Result<_, _>>()?,
            vectors: operands.iter().map(vector).collect::<Result<_>>()?,
            copied: !alike,
        })
    }

    fn copy_in(&self) -> Result<()> {
        for (operand, vector) in self.operands.iter().zip(&self.vectors).filter(|_| self.copied) {
            vector.f_view_as(operand)?.f_copy_(operand)?;
        }
        Ok(())
    }

    fn copy_out(&self) -> Result<()> {
        let pairs = self.operands.iter().zip(&self.vectors).enumerate();
        for (_, (operand, vector)) in pairs.filter(|&(index, _)| self.copied && index != 1) {
            operand.f_detach()?.f_copy_(&vector.f_view_as(operand)?)?;
        }
        mark_written(&self.operands[0])
    }
}
