//! One replica's gradients, in a few flat tensors to be summed.
//!
//! Each parameter's gradient is its part of a bucket, so the backward pass adds straight into them.

use tch::Kind;

use crate::error::Result;
use crate::sys::autograd::set_gradient;
use crate::sys::inspect::inspect;
use crate::sys::{bytes, threads};
use crate::transfer::allocate;

/// Bounds the extra memory that a sum between devices takes, and lets Gloo work on several at once.
const BUCKET_BYTES: usize = 32 << 20;

/// Each gradient starts at a multiple of this many elements, as vectorised kernels like.
const ALIGNMENT: usize = 16;

pub(super) struct Buckets {
    pub flat: Vec<tch::Tensor>,
    slots: Vec<Slot>,
    /// The buckets hold this step's gradients, not the last one's.
    pub current: bool,
}

struct Slot {
    parameter: tch::Tensor,
    /// Laid out like the parameter, with a version counter of its own.
    gradient: tch::Tensor,
    /// That counter when the step began. A backward pass that reaches the parameter advances it.
    version: i64,
}

impl Buckets {
    /// `parameters` are pairs of this replica's tensor and the model's. The model's decide which
    /// share a bucket, so that all replicas agree.
    pub fn new(parameters: &[(tch::Tensor, tch::Tensor)]) -> Result<Self> {
        let mut plans: Vec<((tch::Device, Kind), tch::Device, usize)> = Vec::new();
        let mut places = Vec::new();
        for (own, original) in parameters {
            let (key, elements) = ((original.device(), own.f_kind()?), own.numel());
            let fits =
                |length: usize| (length + elements) * key.1.elt_size_in_bytes() <= BUCKET_BYTES;
            let open = plans
                .iter()
                .rposition(|&(other, device, _)| other == key && device == own.device());
            let bucket = open.filter(|&bucket| fits(plans[bucket].2)).unwrap_or_else(|| {
                plans.push((key, own.device(), 0));
                plans.len() - 1
            });
            places.push((own, bucket, plans[bucket].2));
            plans[bucket].2 += elements.next_multiple_of(ALIGNMENT);
        }
        plans.iter_mut().take(1).for_each(|first| first.2 += 1);
        let bucket = |&((_, kind), device, length): &(_, tch::Device, usize)| {
            allocate(&[length as i64], kind, device.try_into()?)
        };
        let flat: Vec<tch::Tensor> = plans.iter().map(bucket).collect::<Result<_>>()?;
        let slot = |(own, bucket, offset): (&tch::Tensor, usize, usize)| {
            let facts = inspect(own)?;
            let part = inspect(&flat[bucket])?.alias(facts.kind()?, offset, own.numel())?;
            let shaped = match facts.dense {
                true => part.f_as_strided(facts.sizes(), facts.strides(), offset as i64)?,
                false => part.f_view(facts.sizes())?,
            };
            Ok(Slot { parameter: own.shallow_clone(), gradient: shaped.f_detach()?, version: 0 })
        };
        Ok(Self {
            slots: places.into_iter().map(slot).collect::<Result<_>>()?,
            flat,
            current: false,
        })
    }

    /// Makes the buckets the parameters' gradients, which start from zero once in each step.
    pub fn open(&mut self) -> Result<()> {
        if !self.current {
            self.flat.iter_mut().try_for_each(zero)?;
            for slot in &mut self.slots {
                slot.version = slot.gradient.f_internal_version()?;
            }
            self.current = true;
        }
        self.install(std::iter::repeat(true))
    }

    /// Whether each parameter has had a gradient in this step.
    pub fn used(&self) -> impl Iterator<Item = Result<bool>> {
        self.slots
            .iter()
            .map(|slot| Ok(self.current && slot.gradient.f_internal_version()? != slot.version))
    }

    /// A spare element, zero at the start of a step, that is summed along with the gradients.
    pub fn flag(&self) -> Result<Option<tch::Tensor>> {
        Ok(self.flat.first().map(|first| first.f_get(-1)).transpose()?)
    }

    pub fn scale(&mut self, factor: f64) -> Result<()> {
        let factor = tch::Tensor::from(factor);
        Ok(self.flat.iter_mut().try_for_each(|bucket| bucket.f_mul_(&factor).map(drop))?)
    }

    /// Leaves a gradient on just the parameters that `used` marks.
    pub fn install(&self, used: impl Iterator<Item = bool>) -> Result<()> {
        let mut slots = self.slots.iter().zip(used);
        slots.try_for_each(|(slot, used)| {
            set_gradient(&slot.parameter, used.then_some(&slot.gradient))
        })
    }
}

/// On the host, `memset` is about twice as fast as libtorch's fill.
fn zero(bucket: &mut tch::Tensor) -> Result<()> {
    if bucket.device() != tch::Device::Cpu {
        return Ok(bucket.f_zero_().map(drop)?);
    }
    let memory = bytes::host_bytes_mut(std::slice::from_mut(bucket))?.into_iter().flatten();
    threads::for_each(
        memory.flat_map(|all| all.chunks_mut(4 << 20)).collect(),
        |part, (): &mut ()| {
            part.fill(0);
            Ok(())
        },
    )
}
