//! Several tensors side by side in one vector, so that they travel together.
//!
//! Where each element lies depends on the model alone, and so is the same for every replica and rank.

use std::hash::Hash;

use rustc_hash::FxHashMap;
use tch::{Kind, Tensor};

use crate::device::AnyDevice;
use crate::error::Result;
use crate::sys::inspect::{Dims, inspect};
use crate::sys::stream::queue_copies;
use crate::transfer::allocate;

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

    /// Adds `room` elements at the end, which [`pack`](Self::pack) leaves as they come.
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

    /// Each member's part of `vector`, with a version counter of its own.
    pub fn parts(&self, vector: &Tensor) -> Result<Vec<Tensor>> {
        let all = inspect(vector)?;
        let part = |Member { offset, sizes, strides, .. }: &Member| {
            let (start, elements) = (all.offset as usize + offset, sizes.iter().product::<i64>());
            let part = all.alias(all.kind()?, start, elements as usize)?;
            let shaped = match strides {
                Some(strides) => part.f_as_strided(&**sizes, &**strides, start as i64)?,
                None => part.f_view(&**sizes)?,
            };
            Ok(shaped.f_data()?)
        };
        self.members.iter().map(part).collect()
    }

    /// A new vector with the members' `values`, which are on `device`. One that is absent is zero.
    pub fn pack(&self, values: Vec<Option<Tensor>>, device: AnyDevice) -> Result<Tensor> {
        let is_full = self.filled == self.len && values.iter().all(Option::is_some);
        let vector = if is_full { self.allocate(device) } else { self.zeros(device) }?;
        let mut pairs = Vec::with_capacity(values.len());
        for (mut part, value) in self.parts(&vector)?.into_iter().zip(values) {
            match value {
                Some(sparse) if sparse.is_sparse() => drop(part.f_zero_()?.f_add_(&sparse)?),
                Some(dense) => pairs.push((part, dense)),
                None => {}
            }
        }
        queue_copies(&pairs).map(|()| vector)
    }

    /// The elements of the only one of `values`, if they lie as the vector's would.
    pub fn borrow(&self, values: &[&Tensor]) -> Result<Option<Tensor>> {
        let ([value], [Member { strides: None, .. }]) = (values, &self.members[..]) else {
            return Ok(None);
        };
        let meta = inspect(value)?;
        meta.contiguous.then(|| meta.flat()).transpose()
    }

    /// A vector with `values`, which must only be read.
    pub fn vector_of(&self, values: &[&Tensor]) -> Result<Tensor> {
        let handles = || values.iter().map(|value| Some(value.shallow_clone())).collect();
        self.borrow(values)?.map_or_else(|| self.pack(handles(), inspect(values[0])?.device()?), Ok)
    }
}
