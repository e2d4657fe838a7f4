//! Taking parts of a tensor.

use super::call::{OrPanic, Raw, apply, run, shape_error};
use super::{Handle, Tensor};
use crate::device::Device;
use crate::device::same::SameDevice;
use crate::dtype::DType;
use crate::dtype::promote::SameDType;
use crate::error::{Error, Result};
use crate::sealed::Token;
use crate::shape::length::{Index, Length, saturate};
use crate::shape::locate::{AxisAt, Has};
use crate::shape::same::SameShape;
use crate::shape::width::{Field, Record, Width};
use crate::shape::{AnyShape, Dim, Shape, check};
use crate::sys::number;

/// Succeeds if the axis at `position` has `length` items from `start` on.
pub(super) fn expect_span(tensor: &Handle, position: i64, start: i64, length: i64) -> Result<()> {
    let size = tensor.length(position)?;
    if start.saturating_add(length) <= size {
        return Ok(());
    }
    let from = if start == 0 { String::new() } else { format!(", starting at {start}") };
    Err(shape_error(format!("cannot take {length} from an axis of length {size}{from}")))
}

/// Succeeds if `index`, which may count from the end, is inside the axis at `position`.
#[cold]
fn expect_index(tensor: &Handle, position: i64, index: i64) -> Result<()> {
    let size = tensor.length(position)?;
    if (-size..size).contains(&index) { Ok(()) } else { Err(out_of_range(index, size)) }
}

fn out_of_range(index: i64, size: i64) -> Error {
    shape_error(format!("index {index} is out of range for an axis of length {size}"))
}

/// When an operation compares a tensor of indices with the axis that they point into.
///
/// A GPU kernel that meets a bad index reports it late, and leaves the device unusable. Looking
/// first prevents that, but waits for the device, so only the `Result` forms do it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Bounds {
    First,
    OnFailure,
}

impl Bounds {
    /// Runs `op`, for which each of `indices` but those equal to `ignored` must be below `size`.
    #[inline]
    pub(super) fn around(
        self,
        indices: &tch::Tensor,
        size: i64,
        ignored: Option<i64>,
        op: impl FnOnce() -> Raw,
    ) -> Result<tch::Tensor> {
        let check = || {
            let mut outside =
                number::lt(indices, 0.into())?.f_logical_or(&number::ge(indices, size.into())?)?;
            if let Some(ignored) = ignored {
                outside = outside.f_logical_and(&number::ne(indices, ignored.into())?)?;
            }
            let outside = indices.f_masked_select(&outside)?;
            match outside.numel() {
                0 => Ok(()),
                _ => Err(out_of_range(outside.f_int64_value(&[0])?, size)),
            }
        };
        if self == Self::First {
            check()?;
        }
        op().map_err(|error| check().err().unwrap_or(error.into()))
    }
}

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// A view of item `index` along `axis`. A negative index counts from the end.
    ///
    /// ```
    /// use typetorch::prelude::*;
    ///
    /// let x = Tensor::from_array([[1, 2, 3], [4, 5, 6]], Cpu);
    /// assert_eq!(x.select(Last, at!(2)).to_array(), [3, 6]); // checked by the compiler
    /// assert_eq!(x.select(At::<0>, -1).to_array(), [4, 5, 6]); // checked at run time
    /// ```
    #[inline]
    #[track_caller]
    pub fn select<A, const K: i64>(
        &self,
        axis: A,
        index: impl Index<S::Dim>,
    ) -> Tensor<S::Without, T, D>
    where
        S: Has<A, K>,
    {
        self.try_select(axis, index).or_panic()
    }

    /// As [`select`](Self::select), with an error for an index out of range.
    #[inline]
    pub fn try_select<A, const K: i64>(
        &self,
        _axis: A,
        index: impl Index<S::Dim>,
    ) -> Result<Tensor<S::Without, T, D>>
    where
        S: Has<A, K>,
    {
        let index = index.get(Token);
        apply("select", &[&self.handle], || {
            let item = self.as_tch().f_select(K, index);
            item.map_err(|error| expect_index(&self.handle, K, index).err().unwrap_or(error.into()))
        })
    }

    /// A view of one field of a record axis: without that axis for a number, else with the field's own.
    ///
    /// ```
    /// use typetorch::prelude::*;
    ///
    /// #[derive(Axis)]
    /// struct Rgb { red: f32, green: f32, blue: f32 }
    ///
    /// let pixels = Tensor::from_array([Rgb { red: 0.1, green: 0.2, blue: 0.3 }], Cpu);
    /// assert_eq!(pixels.field(field!(Rgb.green)).to_array(), [0.2]);
    /// ```
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn field<A: Record, F: Width, const K: i64>(
        &self,
        field: Field<A, F>,
    ) -> Tensor<F::IfSingle<S::Without, S::With<F::Axis>>, T, D>
    where
        S: Has<A, K>,
    {
        let is_single = <F::IfSingle<(), AnyShape>>::AXES.is_some();
        self.unary("field", |x| match is_single {
            true => x.f_select(K, saturate(field.start)),
            false => x.f_narrow(K, saturate(field.start), saturate(F::WIDTH)),
        })
    }

    /// A view of `length` items along `axis`, from `start` on.
    ///
    /// `length` is a `usize`, or `Const::<N>` to keep it in the type.
    #[inline]
    #[track_caller]
    pub fn narrow<A, const K: i64, L: Length<S::Dim>>(
        &self,
        axis: A,
        start: usize,
        length: L,
    ) -> Tensor<S::With<L::Out>, T, D>
    where
        S: Has<A, K>,
    {
        self.try_narrow(axis, start, length).or_panic()
    }

    /// As [`narrow`](Self::narrow), with an error if the axis is too short.
    #[inline]
    pub fn try_narrow<A, const K: i64, L: Length<S::Dim>>(
        &self,
        _axis: A,
        start: usize,
        length: L,
    ) -> Result<Tensor<S::With<L::Out>, T, D>>
    where
        S: Has<A, K>,
    {
        let (start, length) = (saturate(start), length.get(Token));
        apply("narrow", &[&self.handle], || {
            self.as_tch().f_narrow(K, start, length).map_err(|error| {
                expect_span(&self.handle, K, start, length).err().unwrap_or(error.into())
            })
        })
    }

    /// Views of `N` pieces along `axis`, each `length` long, which together are all of it.
    ///
    /// ```
    /// use typetorch::prelude::*;
    ///
    /// let qkv: Tensor<S2<5, 2304>, f32, Cpu> = Tensor::zeros(Cpu);
    /// let [q, _k, _v] = qkv.split(Last, Const::<768>);
    /// let _: Tensor<S2<5, 768>, f32, Cpu> = q;
    /// ```
    #[track_caller]
    pub fn split<A, const K: i64, L: Length<S::Dim>, const N: usize>(
        &self,
        _axis: A,
        length: L,
    ) -> [Tensor<S::With<L::Out>, T, D>; N]
    where
        S: Has<A, K>,
    {
        const { check::pieces(N, L::Out::SPEC, S::Dim::SPEC) };
        let length = length.get(Token);
        let pieces = run("split", &[&self.handle], || {
            let size = self.handle.length(K)?;
            if length.checked_mul(N as i64) != Some(size) {
                let what = format!("an axis of length {size} into {N} pieces of {length}");
                return Err(shape_error(format!("cannot split {what}")));
            }
            Ok(self.as_tch().f_split_with_sizes([length; N], K)?)
        });
        let mut pieces = pieces.or_panic().into_iter();
        std::array::from_fn(|_| {
            Tensor::assume(pieces.next().expect("one piece for each size"), self.handle.device)
        })
    }

    /// PyTorch's `chunk`: views of at most `count` pieces along `axis`, the last maybe shorter.
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn chunk<A, const K: i64>(
        &self,
        _axis: A,
        count: usize,
    ) -> Vec<Tensor<S::With<<S::Dim as Dim>::Resized>, T, D>>
    where
        S: Has<A, K>,
    {
        let op = || Ok(self.as_tch().f_chunk(saturate(count), K)?);
        let pieces = run("chunk", &[&self.handle], op).or_panic();
        pieces.into_iter().map(|piece| Tensor::assume(piece, self.handle.device)).collect()
    }

    /// A copy of the items along `axis` that `indices` lists.
    #[track_caller]
    pub fn index_select<A, const K: i64, N: Dim, I: SameDType<i64>, E: Device>(
        &self,
        _axis: A,
        indices: &Tensor<(N,), I, E>,
    ) -> Tensor<S::With<N>, T, D::Out>
    where
        S: Has<A, K>,
        D: SameDevice<E>,
    {
        index_select(&self.handle, K, &indices.handle, Bounds::OnFailure).or_panic()
    }

    /// As [`index_select`](Self::index_select), with an error for an index out of range.
    #[allow(clippy::type_complexity)]
    pub fn try_index_select<A, const K: i64, N: Dim, I: SameDType<i64>, E: Device>(
        &self,
        _axis: A,
        indices: &Tensor<(N,), I, E>,
    ) -> Result<Tensor<S::With<N>, T, D::Out>>
    where
        S: Has<A, K>,
        D: SameDevice<E>,
    {
        index_select(&self.handle, K, &indices.handle, Bounds::First)
    }

    /// PyTorch's `gather`: for each place in `indices`, the element that it points to along `axis`.
    #[track_caller]
    pub fn take_along<A, const K: i64, R: AxisAt<K>, I: SameDType<i64>, E: Device>(
        &self,
        _axis: A,
        indices: &Tensor<R, I, E>,
    ) -> Tensor<R, T, D::Out>
    where
        S: Has<A, K, Without: SameShape<R::Without>>,
        D: SameDevice<E>,
    {
        apply("take_along", &[&self.handle, &indices.handle], || {
            let op = || self.as_tch().f_gather(K, indices.as_tch(), false);
            Bounds::OnFailure.around(indices.as_tch(), self.handle.length(K)?, None, op)
        })
        .or_panic()
    }
}

#[inline]
fn index_select<S: Shape, T: DType, D: Device>(
    source: &Handle,
    position: i64,
    indices: &Handle,
    bounds: Bounds,
) -> Result<Tensor<S, T, D>> {
    apply("index_select", &[source, indices], || {
        let op = || source.tch.f_index_select(position, &indices.tch);
        bounds.around(&indices.tch, source.length(position)?, None, op)
    })
}
