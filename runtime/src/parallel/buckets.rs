//! Several tensors side by side in one vector, so that they travel together.
//!
//! Where each element lies depends on the model alone, and so is the same for every replica and rank.

use std::hash::Hash;

use rustc_hash::FxHashMap;
use tch::{Kind, Tensor};

use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::block::allocate;
use crate::sys::inspect::{Dims, TensorMeta, inspect};
use crate::sys::stream::queue_copies;

/// Each tensor starts at a multiple of this many elements, as vectorised kernels like.
const ALIGNMENT: usize = 16;

pub(super) struct Bucket {
    pub kind: Kind,
    /// The length of its vector.
    pub len: usize,
    pub members: Vec<Member>,
    /// How many elements those have.
    filled: usize,
}

pub(super) struct Member {
    /// What the caller knows it by.
    pub number: usize,
    offset: usize,
    sizes: Dims,
    /// `None` for row-major order.
    strides: Option<Dims>,
}

/// Buckets of up to `most` bytes for `tensors`, in the order of their first members. Those in a bucket have
/// one key. A tensor of over half that size has its own, and a dense one `keeps_strides` if that is set.
pub(super) fn fill<'a, K: Copy + Eq + Hash>(
    tensors: impl IntoIterator<Item = (usize, &'a Tensor, K)>,
    most: usize,
    keeps_strides: bool,
) -> Result<Vec<(K, Bucket)>> {
    let (mut buckets, mut open) = (Vec::<(K, Bucket)>::new(), FxHashMap::<_, usize>::default());
    for (number, tensor, key) in tensors {
        let meta = inspect(tensor)?;
        let (kind, elements) = (meta.kind()?, meta.elements as usize);
        let room = most / kind.elt_size_in_bytes();
        let is_small = elements <= room / 2;
        let fits = |&index: &usize| is_small && buckets[index].1.len + elements <= room;
        let index = open.get(&(key, kind)).copied().filter(fits).unwrap_or(buckets.len());
        if index == buckets.len() {
            buckets.push((key, Bucket { kind, len: 0, members: Vec::new(), filled: 0 }));
            is_small.then(|| open.insert((key, kind), index));
        }
        let bucket = &mut buckets[index].1;
        let offset = bucket.len.next_multiple_of(ALIGNMENT);
        let strides =
            (keeps_strides && meta.dense && !meta.contiguous).then(|| meta.strides().into());
        bucket.members.push(Member { number, offset, sizes: meta.sizes().into(), strides });
        (bucket.len, bucket.filled) = (offset + elements, bucket.filled + elements);
    }
    Ok(buckets)
}

impl Bucket {
    pub fn bytes(&self) -> usize {
        self.len * self.kind.elt_size_in_bytes()
    }

    /// Adds `room` elements at the end, for the caller to fill.
    pub fn extend(&mut self, room: usize) {
        (self.len, self.filled) = (self.len + room, self.filled + room);
    }

    /// A vector with any contents.
    pub fn allocate(&self, device: AnyDevice) -> Result<Tensor> {
        allocate(&[self.len as i64], self.kind, device)
    }

    pub fn zeros(&self, device: AnyDevice) -> Result<Tensor> {
        let mut vector = self.allocate(device)?;
        // `memset` is about twice as fast as libtorch's fill.
        if device.is_cpu() {
            inspect(&vector)?.bytes()?.zero()?
        } else {
            drop(vector.f_zero_()?)
        }
        Ok(vector)
    }

    /// A vector with any contents in the members' places, and zeros between them.
    pub fn blank(&self, device: AnyDevice) -> Result<Tensor> {
        if self.filled == self.len { self.allocate(device) } else { self.zeros(device) }
    }

    /// Each member's part of `vector`.
    pub fn parts(&self, vector: &Tensor) -> Result<Vec<Tensor>> {
        let all = inspect(vector)?;
        self.members.iter().map(|member| member.part(&all)).collect()
    }

    /// Gives the member at `index` its `value`, which is on the vector's device, or else zeros.
    pub fn put(&self, vector: &Tensor, index: usize, value: Option<&Tensor>) -> Result<()> {
        let (all, member) = (inspect(vector)?, &self.members[index]);
        match value.map(|value| inspect(value).map(|meta| (value, meta))).transpose()? {
            Some((_, meta)) if member.is_like(&meta) && all.device()?.is_cpu() => {
                let (start, from) = (member.offset * self.kind.elt_size_in_bytes(), meta.bytes()?);
                all.bytes()?.slice(start..start + from.len()).copy_from(from)?;
            }
            Some((value, _)) if value.is_sparse() => {
                drop(member.part(&all)?.f_zero_()?.f_add_(value)?)
            }
            Some((value, _)) => member.part(&all)?.f_copy_(value)?,
            None => drop(member.part(&all)?.f_zero_()?),
        }
        Ok(())
    }

    /// The elements of the only one of `values`, if they lie as the vector's would.
    pub fn borrow(&self, values: &[&Tensor]) -> Result<Option<Tensor>> {
        let ([value], [member]) = (values, &self.members[..]) else { return Ok(None) };
        let meta = inspect(value)?;
        (member.is_like(&meta) && meta.elements as usize == self.len)
            .then(|| meta.flat())
            .transpose()
    }

    /// A vector with `values`, which must only be read.
    pub fn vector_of(&self, values: &[&Tensor]) -> Result<Tensor> {
        if let Some(own) = self.borrow(values)? {
            return Ok(own);
        }
        let vector = self.blank(inspect(values[0])?.device()?)?;
        let values = values.iter().map(|value| value.shallow_clone());
        queue_copies(&Vec::from_iter(self.parts(&vector)?.into_iter().zip(values))).map(|()| vector)
    }
}

impl Member {
    /// Whether the elements of a tensor of its shape are in its order.
    fn is_like(&self, value: &TensorMeta<'_>) -> bool {
        self.strides.as_ref().map_or(value.contiguous, |strides| **strides == *value.strides())
    }

    /// Its part of a vector, with a version counter of its own.
    fn part(&self, vector: &TensorMeta<'_>) -> Result<Tensor> {
        let Self { offset, sizes, strides, .. } = self;
        let (start, elements) = (vector.offset as usize + offset, sizes.iter().product::<i64>());
        let mut part = vector.alias(vector.kind()?, start, elements as usize)?;
        Ok(match strides {
            _ if sizes.len() == 1 => part,
            Some(strides) => part.f_as_strided_(&**sizes, &**strides, start as i64)?,
            None => part.f_resize_(&**sizes)?,
        })
    }
}
