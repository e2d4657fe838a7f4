//! One replica's gradients, packed into a few flat tensors to be summed.

use tch::Kind;

use crate::error::Result;
use crate::sys::autograd::set_gradient;
use crate::sys::inspect::inspect;

/// Bounds the extra memory that a sum between devices takes, and lets Gloo work on several at once.
const BUCKET_BYTES: usize = 32 << 20;

/// Each gradient starts at a multiple of this many elements, as vectorised kernels like.
const ALIGNMENT: usize = 16;

pub(super) struct Buckets {
    pub flat: Vec<tch::Tensor>,
    /// Each trainable parameter, and its part of a bucket, shaped like it.
    slots: Vec<(tch::Tensor, tch::Tensor)>,
}

impl Buckets {
    /// `parameters` are pairs of the model's tensor and this replica's. The model's decide which
    /// share a bucket, so that all replicas agree.
    pub fn new<'a>(
        parameters: impl Iterator<Item = (&'a tch::Tensor, &'a tch::Tensor)>,
    ) -> Result<Self> {
        let mut plans: Vec<((tch::Device, Kind), tch::Device, usize)> = Vec::new();
        let mut places = Vec::new();
        for (original, own) in parameters {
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
            places.push((own, bucket, plans[bucket].2 as i64));
            plans[bucket].2 += elements.next_multiple_of(ALIGNMENT);
        }
        let zeros = |&((_, kind), device, length): &(_, _, usize)| {
            tch::Tensor::f_zeros([length as i64], (kind, device))
        };
        let flat: Vec<tch::Tensor> = plans.iter().map(zeros).collect::<Result<_, _>>()?;
        let slot = |(own, bucket, offset): (&tch::Tensor, usize, i64)| {
            let part =
                flat[bucket].f_narrow(0, offset, own.numel() as i64)?.f_view(&own.size()[..])?;
            Ok((own.shallow_clone(), part.f_detach()?))
        };
        Ok(Self { slots: places.into_iter().map(slot).collect::<Result<_>>()?, flat })
    }

    /// Whether each parameter has a gradient.
    pub fn used(&self) -> impl Iterator<Item = Result<bool>> {
        self.slots.iter().map(|(parameter, _)| Ok(inspect(parameter)?.has_gradient))
    }

    /// Moves the gradients into the buckets, times `weight`. A missing one counts as zero.
    pub fn pack(&mut self, weight: f64) -> Result<()> {
        let weight = tch::Tensor::from(weight);
        for (parameter, part) in &mut self.slots {
            match parameter.f_grad()? {
                gradient if !gradient.defined() => drop(part.f_zero_()?),
                gradient if gradient.is_sparse() => {
                    drop(gradient.f_to_dense(None, false)?.f_mul_out(part, &weight)?)
                }
                gradient => drop(gradient.f_mul_out(part, &weight)?),
            }
            set_gradient(parameter, None)?;
        }
        Ok(())
    }

    /// Makes the buckets' contents the gradients of the parameters that `used` marks.
    pub fn install(&self, used: impl Iterator<Item = bool>) -> Result<()> {
        self.slots
            .iter()
            .zip(used)
            .try_for_each(|((parameter, part), used)| set_gradient(parameter, used.then_some(part)))
    }
}
