//! One replica's gradients, in a few flat tensors to be summed.
//!
//! The backward pass adds straight into them. Where each element lies depends on the model alone,
//! and so is the same for every replica.

use tch::Kind;

use super::layout::Layout;
use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::inspect::inspect;
use crate::sys::storages::storages;
use crate::sys::threads;
use crate::transfer::allocate;

/// Bounds the extra memory that a sum between devices takes, and lets Gloo work on several at once.
const BUCKET_BYTES: usize = 32 << 20;

/// Each gradient starts at a multiple of this many elements, as vectorised kernels like.
const ALIGNMENT: usize = 16;

pub(super) struct Buckets {
    pub flat: Vec<tch::Tensor>,
    /// Each trainable parameter's part of a bucket, with a version counter of its own.
    pub gradients: Vec<tch::Tensor>,
}

impl Buckets {
    /// Buckets with any contents. A gradient has its parameter's strides, which an optimizer's
    /// kernel needs. With several `ranks`, whose strides may differ, it is row-major.
    pub fn new(layout: &Layout, device: AnyDevice, ranks: usize) -> Result<Self> {
        let mut plans: Vec<((Option<AnyDevice>, Kind), usize)> = Vec::new();
        let mut places = Vec::new();
        for (_, entry) in layout.trainable() {
            let (key, elements) = ((entry.pinned(), entry.tensor.f_kind()?), entry.tensor.numel());
            let fits =
                |length: usize| (length + elements) * key.1.elt_size_in_bytes() <= BUCKET_BYTES;
            let open = plans.iter().rposition(|&(other, _)| other == key);
            let bucket = open.filter(|&bucket| fits(plans[bucket].1)).unwrap_or_else(|| {
                plans.push((key, 0));
                plans.len() - 1
            });
            places.push((&*entry.tensor, bucket, plans[bucket].1));
            plans[bucket].1 += elements.next_multiple_of(ALIGNMENT);
        }
        plans.iter_mut().take(1).for_each(|first| first.1 += 1);
        let bucket = |&((pinned, kind), length): &((Option<_>, _), usize)| {
            allocate(&[length as i64], kind, pinned.unwrap_or(device))
        };
        let flat: Vec<tch::Tensor> = plans.iter().map(bucket).collect::<Result<_>>()?;
        let gradient = |(parameter, bucket, offset): (&tch::Tensor, usize, usize)| {
            let meta = inspect(parameter)?;
            let part = inspect(&flat[bucket])?.alias(meta.kind()?, offset, parameter.numel())?;
            let shaped = match meta.dense && ranks == 1 {
                true => part.f_as_strided(meta.sizes(), meta.strides(), offset as i64)?,
                false => part.f_view(meta.sizes())?,
            };
            Ok(shaped.f_data()?)
        };
        Ok(Self { gradients: places.into_iter().map(gradient).collect::<Result<_>>()?, flat })
    }

    /// Whether the program has kept one of the gradients, or a view of one.
    pub fn is_borrowed(&self) -> Result<bool> {
        let mut users = 0;
        for bucket in &self.flat {
            users += storages(bucket)?.map(|storage| storage.users).sum::<usize>();
        }
        for gradient in &self.gradients {
            users += inspect(gradient)?.handles as usize - 1;
        }
        Ok(users > self.flat.len() + self.gradients.len())
    }

    /// A spare element that is summed along with the gradients.
    pub fn flag(&self) -> Result<Option<tch::Tensor>> {
        Ok(self.flat.first().map(|first| first.f_get(-1)).transpose()?)
    }

    pub fn scale(&mut self, factor: f64) -> Result<()> {
        if factor == 1.0 {
            return Ok(());
        }
        let factor = tch::Tensor::from(factor);
        Ok(self.flat.iter_mut().try_for_each(|bucket| bucket.f_mul_(&factor).map(drop))?)
    }

    pub fn add(&mut self, other: &Self) -> Result<()> {
        for (total, part) in self.flat.iter_mut().zip(&other.flat) {
            drop(total.f_add_(&part.f_to_device(total.device())?)?);
        }
        Ok(())
    }

    pub fn zero(&mut self) -> Result<()> {
        const PIECE: usize = 4 << 20;
        for bucket in &mut self.flat {
            if bucket.device() != tch::Device::Cpu {
                drop(bucket.f_zero_()?);
                continue;
            }
            // `memset` is about twice as fast as libtorch's fill.
            let all = inspect(bucket)?.bytes()?;
            let pieces =
                (0..all.len()).step_by(PIECE).map(|at| all.slice(at..all.len().min(at + PIECE)));
            threads::for_each(pieces.collect(), |piece, (): &mut ()| piece.zero())?;
        }
        Ok(())
    }
}
