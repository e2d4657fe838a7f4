//! Splitting a batch over devices.

use std::cell::{Cell, OnceCell};
use std::ops::Range;

use super::GatherFrom;
use super::shards::{Part, Share};
use crate::device::{AnyDevice, Device};
use crate::error::{Error, ErrorKind, Result};
use crate::moves::{Rewrite, Staging, ToDevice};
use crate::tree::{Copying, Cut, Moves, Path, Request, Retag, Walk};

/// Splits a batch over devices, and joins the shards again. Every [`ToDevice`] value has it.
///
/// ```
/// use typetorch::prelude::*;
///
/// let x: Tensor<S2<10, 3>, f32, Cpu> = Tensor::randn(Cpu);
/// let shards = x.scatter((Cpu, CpuN::<1>, CpuN::<2>))?;
/// let _: &Tensor<S2<4, 3>, f32, Cpu> = &shards.0;
/// let _: &Tensor<S2<3, 3>, f32, CpuN<2>> = &shards.2;
///
/// let whole: Tensor<S2<10, 3>, f32, Cpu> = shards.gather(Cpu)?;
/// assert_eq!(whole.to_vec(), x.to_vec());
/// # Ok::<(), typetorch::Error>(())
/// ```
pub trait Scatter: Walk<Moves> + Sized {
    /// One shard for each device: a tuple for a tuple of devices, a `Vec` for a list. The first
    /// shards get one row more if the rows do not divide evenly. The gradient flows back.
    fn scatter<Ds: ScatterTo<Self>>(&self, devices: Ds) -> Result<Ds::Shards> {
        devices.shards(self)
    }

    /// Joins a tuple or `Vec` of shards on `device`. The gradient flows back.
    fn gather<D: GatherFrom<Self>>(&self, device: D) -> Result<D::Whole> {
        device.whole(self, super::gather::Origin::Scatter)
    }
}

impl<X: Walk<Moves>> Scatter for X {}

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
pub trait Divisible<D = AnyDevice>: Walk<Moves> + Sized {
    /// One shard on `D`. A static batch axis has become `Batch`.
    type Shard: ToDevice + Retag<Self>;
}

impl<D, X: Walk<Moves> + Rewrite<Share<D>, Out: ToDevice + Retag<X>>> Divisible<D> for X {
    type Shard = X::Out;
}

/// The rows of shard `index` of `count`.
pub(super) fn share(rows: usize, index: usize, count: usize) -> Range<usize> {
    let start = |index: usize| index * (rows / count) + index.min(rows % count);
    start(index)..start(index + 1)
}

/// Cuts shards from one batch, and checks that its fields agree on how many rows it has.
pub(super) struct Cutter {
    staging: Staging,
    count: usize,
    /// The number of rows, and the first field that had them.
    rows: OnceCell<(usize, String)>,
    /// Some field that is no tensor in a list has that many rows.
    confirmed: Cell<bool>,
}

impl Cutter {
    pub fn new(count: usize) -> Self {
        Self {
            staging: Staging::default(),
            count,
            rows: OnceCell::new(),
            confirmed: Cell::new(false),
        }
    }

    pub fn cut<X, Shard: Retag<X>>(
        &mut self,
        batch: &X,
        index: usize,
        request: Request<'_>,
    ) -> Result<Shard> {
        let (count, known, confirmed) = (self.count, &self.rows, &self.confirmed);
        let shard = |at: &Path<'_>, rows: usize| {
            match at.list_len {
                0 => confirmed.set(true),
                len if len == rows && len > 1 => return Err(ambiguous_list()),
                _ => {}
            }
            let (expected, first) = known.get_or_init(|| (rows, at.to_string()));
            if rows != *expected {
                let message = format!("it has {rows} rows, but `{first}` has {expected}");
                return Err(Error::new(ErrorKind::Shape, message));
            }
            Ok(share(rows, index, count))
        };
        self.staging.retag(batch, &Path::ROOT, Request { cut: Cut::Shard(&shard), ..request })
    }

    /// Copies the shards to their devices, and returns how many rows the batch has.
    pub fn finish(self, shards: &mut [&mut dyn Walk<Moves>]) -> Result<usize> {
        if let Some((_, path)) = self.rows.get().filter(|_| !self.confirmed.get()) {
            return Err(ambiguous_list().at(path));
        }
        self.staging.settle(shards)?;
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
    let mut cutter = Cutter::new(devices.len());
    let cut = |(index, &device)| cutter.cut(batch, index, Request::to(device, copying));
    let mut shards = devices.iter().enumerate().map(cut).collect::<Result<Vec<X::Shard>>>()?;
    let rows = cutter.finish(
        &mut shards.iter_mut().map(|shard| shard as &mut dyn Walk<Moves>).collect::<Vec<_>>(),
    )?;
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
            $(X: Rewrite<Part<{ $count - 1 - $index }, $count, $device>, Out: Retag<X>>,)*
        {
            type Shards = ($(<X as Rewrite<Part<{ $count - 1 - $index }, $count, $device>>>::Out,)*);

            fn shards(self, batch: &X) -> Result<Self::Shards> {
                let mut cutter = Cutter::new($count);
                let mut shards: Self::Shards = ($(cutter.cut(batch, $index, Request::to(self.$index, Copying::Always))?,)*);
                cutter.finish(&mut [$(&mut shards.$index),*])?;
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
