//! Splitting a batch over devices.

use std::cell::{Cell, OnceCell};
use std::ops::Range;

use super::rows::batch_axis;
use super::shards::{Share, StaticShare};
use crate::device::{AnyDevice, Device};
use crate::error::{Error, ErrorKind, Result};
use crate::moves::{Rewrite, ToDevice};
use crate::shape::{Batch, Dim};
use crate::sys::inspect::inspect;
use crate::transfer::{Copying, Request, Transfer};
use crate::tree::{BatchPolicy, Batching, LeafRef, LeafType, Moves, Path, Rebuild, Role, Tree};

/// Devices over which a batch `X` can be split: a tuple of up to 8, or a slice, array or `Vec`.
#[diagnostic::on_unimplemented(
    message = "`{X}` cannot be scattered over `{Self}`",
    note = "give a tuple of up to 8 devices, or a slice of `AnyDevice`",
    note = "over a tuple, a static batch can have up to 1024 rows: `relabel` a longer axis as `Batch`"
)]
pub trait ScatterTo<X> {
    /// A shard for each.
    type Shards;

    #[doc(hidden)]
    fn shards(self, batch: &X) -> Result<Self::Shards>;
}

/// A batch that can be cut into any number of shards: the bound for code that is generic over it.
pub trait Divisible<D = AnyDevice>: Tree<Moves> + Sized {
    /// One shard on `D`. A static batch axis has become `Batch`.
    type Shard: ToDevice + Rebuild<Self>;
}

impl<D, X: Tree<Moves> + Rewrite<Share<D>, Out: ToDevice + Rebuild<X>>> Divisible<D> for X {
    type Shard = X::Out;
}

/// The rows of shard `index` of `count`.
pub(super) fn share(rows: usize, index: usize, count: usize) -> Range<usize> {
    let start = |index: usize| index * (rows / count) + index.min(rows % count);
    start(index)..start(index + 1)
}

/// Cuts shards from one batch, and checks that its fields agree on how many rows it has.
pub(super) struct Splitter {
    transfer: Transfer,
    count: usize,
    /// The shard that is being cut.
    index: usize,
    /// The number of rows, and the first field that had them.
    rows: OnceCell<(usize, String)>,
    /// Some field has that many rows for certain, and not as a tensor in a list.
    confirmed: Cell<bool>,
}

impl BatchPolicy for Splitter {
    fn tensor(&self, leaf: LeafRef<'_>, new: &LeafType, at: &Path<'_>) -> Result<tch::Tensor> {
        let mut part = leaf.tch.shallow_clone();
        if let Some(axis) = batch_axis(leaf, new.axes, at)? {
            let marked = |axes: &[_]| new.axes != Some(axes) && at.batching != Batching::Bare;
            let certain =
                leaf.declared.axes.is_some_and(|axes| axes[axis] == Batch::SPEC || marked(axes));
            let count = inspect(leaf.tch)?.sizes()[axis] as usize;
            let rows = self.share(count, if certain { 0 } else { at.list_len }, at)?;
            part = part.f_narrow(axis as i64, rows.start as i64, rows.len() as i64)?;
            if new.role == Role::Parameter {
                part = part.f_detach()?.f_set_requires_grad(leaf.tch.requires_grad())?;
            }
        }
        new.check_shape(&part).map(|()| part)
    }

    fn rows(&self, count: usize, _: bool, at: &Path<'_>) -> Result<Range<usize>> {
        self.share(count, 0, at)
    }
}

impl Splitter {
    pub fn new(count: usize) -> Self {
        Self {
            transfer: Transfer::default(),
            count,
            index: 0,
            rows: OnceCell::new(),
            confirmed: Cell::new(false),
        }
    }

    pub fn cut<X, Shard: Rebuild<X>>(
        &mut self,
        batch: &X,
        index: usize,
        request: Request<'_>,
    ) -> Result<Shard> {
        self.index = index;
        self.transfer.rebuild_at(batch, request, &Path::ROOT, Some(self))
    }

    /// This shard's part of a field's `rows`. Unless `list_len` is 0, the field is in a list that long,
    /// whose items might be the rows instead.
    fn share(&self, rows: usize, list_len: usize, at: &Path<'_>) -> Result<Range<usize>> {
        self.confirmed.update(|confirmed| confirmed || list_len == 0);
        if list_len == rows && rows > 1 {
            return Err(ambiguous_list());
        }
        let (expected, first) = self.rows.get_or_init(|| (rows, at.text()));
        if rows != *expected {
            let message = format!("it has {rows} rows, but `{first}` has {expected}");
            return Err(Error::new(ErrorKind::Shape, message));
        }
        Ok(share(rows, self.index, self.count))
    }

    /// Copies the shards to their devices, and returns how many rows the batch has.
    pub fn finish<'v>(
        self,
        shards: impl IntoIterator<Item = &'v mut dyn Tree<Moves>>,
    ) -> Result<usize> {
        if let Some((_, path)) = self.rows.get().filter(|_| !self.confirmed.get()) {
            return Err(ambiguous_list().at(path));
        }
        self.transfer.finish(shards)?;
        self.rows.into_inner().map(|(rows, _)| rows).ok_or_else(|| {
            let message = "nothing in the value has rows to split: give its tensors a `Batch` axis, mark a field \
                           `#[typetorch(split)]`, or mark the batch's `Dim` parameter `#[typetorch(batch)]`";
            Error::new(ErrorKind::Invalid, message)
        })
    }
}

fn ambiguous_list() -> Error {
    let message = "its list could have an item for each row, or each tensor in it could have the rows: \
                   make the list an `Items`, or give its tensors a `Batch` axis";
    Error::new(ErrorKind::Shape, message)
}

/// A shard for each of `devices`, and how many rows the batch has.
pub(super) fn over_list<X: Divisible<D>, D: Device>(
    batch: &X,
    devices: &[D],
    copying: Copying,
) -> Result<(Vec<X::Shard>, usize)> {
    if devices.is_empty() {
        return Err(Error::new(ErrorKind::Invalid, "a batch cannot be scattered over no devices"));
    }
    let mut splitter = Splitter::new(devices.len());
    let cut = |(index, &device)| splitter.cut(batch, index, Request::to(device, copying));
    let mut shards = devices.iter().enumerate().map(cut).collect::<Result<Vec<X::Shard>>>()?;
    let rows = splitter.finish(shards.iter_mut().map(|shard| shard as _))?;
    Ok((shards, rows))
}

macro_rules! lists {
    ($([$($generics:tt)*] $list:ty;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<X: Divisible<D>, D: Device, $($generics)*> ScatterTo<X> for $list {
            type Shards = Vec<X::Shard>;

            fn shards(self, batch: &X) -> Result<Self::Shards> {
                Ok(over_list(batch, &self[..], Copying::Always)?.0)
            }
        }
    )*};
}
crate::moves::for_device_lists!(lists);

/// One device takes the whole batch, whose type then shows no batch axis to look for.
#[diagnostic::do_not_recommend]
impl<X: ToDevice, D: Device> ScatterTo<X> for (D,) {
    type Shards = (X::On<D>,);

    fn shards(self, batch: &X) -> Result<Self::Shards> {
        Ok((batch.to_device(self.0)?,))
    }
}

macro_rules! tuples {
    ($($count:literal: [$($index:tt $device:ident)*])*) => {$(
        #[diagnostic::do_not_recommend]
        impl<X, $($device: Device),*> ScatterTo<X> for ($($device,)*)
        where
            $(X: Rewrite<StaticShare<{ $count - 1 - $index }, $count, $device>, Out: Rebuild<X>>,)*
        {
            type Shards = ($(<X as Rewrite<StaticShare<{ $count - 1 - $index }, $count, $device>>>::Out,)*);

            fn shards(self, batch: &X) -> Result<Self::Shards> {
                let mut splitter = Splitter::new($count);
                let mut shards: Self::Shards = ($(splitter.cut(batch, $index, Request::to(self.$index, Copying::Always))?,)*);
                splitter.finish([$(&mut shards.$index as _),*])?;
                Ok(shards)
            }
        }
    )*};
}

tuples! {
    2: [0 A 1 B]
    3: [0 A 1 B 2 C]
    4: [0 A 1 B 2 C 3 D]
    5: [0 A 1 B 2 C 3 D 4 E]
    6: [0 A 1 B 2 C 3 D 4 E 5 F]
    7: [0 A 1 B 2 C 3 D 4 E 5 F 6 G]
    8: [0 A 1 B 2 C 3 D 4 E 5 F 6 G 7 H]
}
