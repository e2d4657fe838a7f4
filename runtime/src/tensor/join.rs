//! Joining tensors along an axis.

use std::marker::PhantomData;

use smallvec::SmallVec;

use super::call::{OrPanic, Raw, apply, shape_error};
use super::{Handle, Tensor};
use crate::device::Device;
use crate::device::same::SameDevice;
use crate::dtype::DType;
use crate::dtype::promote::Promote;
use crate::error::{Error, Result};
use crate::shape::check::Joined;
use crate::shape::locate::{AxisAt, Has, InsertAt};
use crate::shape::same::{Flush, Join};
use crate::shape::{AnyShape, At, Const, Dim, Dyn, Shape};

/// The dtype of `T` joined with `U`. Both have axes.
type Promoted<T, U> = <T as Promote<U, AnyShape, AnyShape>>::Out;

/// Joins `parts` by `op`. They must agree in every axis but the one at `along`, if that is given.
#[inline]
fn join<S: Shape, T: DType, D: Device>(
    name: &str,
    parts: &[&Handle],
    along: Option<i64>,
    op: impl FnOnce(&[&tch::Tensor]) -> Raw,
) -> Result<Tensor<S, T, D>> {
    if parts.is_empty() {
        return Err(shape_error(format!("cannot `{name}` an empty list of tensors")));
    }
    apply(name, parts, || {
        let tensors: SmallVec<_, 8> = parts.iter().map(|part| &part.tch).collect();
        op(&tensors).map_err(|error| mismatch(parts, along).unwrap_or(error.into()))
    })
}

/// Joins two tensors along `position`, if `check` agrees. `R` is the second one's shape.
#[inline]
fn cat_pair<R: Shape, S: Shape, T: DType, D: Device>(
    parts: [&Handle; 2],
    position: i64,
    check: impl FnOnce() -> Result<()>,
) -> Result<Tensor<S, T, D>> {
    apply("cat", &parts, || {
        // libtorch passes over an empty vector, which would leave the result the other's rank.
        if S::AXES.is_some()
            && R::AXES.is_none()
            && let Some(error) = mismatch(&parts, Some(position))
        {
            return Err(error);
        }
        check()?;
        let joined = tch::Tensor::f_cat(&parts.map(|part| &part.tch), position);
        joined.map_err(|error| mismatch(&parts, Some(position)).unwrap_or(error.into()))
    })
}

#[cold]
fn mismatch(parts: &[&Handle], along: Option<i64>) -> Option<Error> {
    let others = |part: &Handle| {
        let mut sizes = part.tch.size();
        if let Some(position) = along {
            part.length(position).ok()?;
            sizes.remove(position.rem_euclid(sizes.len() as i64) as usize);
        }
        Some(sizes)
    };
    let first = others(parts[0])?;
    let odd = parts.iter().filter_map(|part| others(part)).find(|sizes| *sizes != first)?;
    Some(shape_error(format!("cannot concatenate: the other axes are `{first:?}` and `{odd:?}`")))
}

fn handles<'a, S: Shape, T: DType, D: Device + 'a>(
    parts: impl IntoIterator<Item = &'a Tensor<S, T, D>>,
) -> SmallVec<&'a Handle, 8> {
    parts.into_iter().map(|part| &part.handle).collect()
}

#[allow(clippy::type_complexity)]
impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// This tensor followed by `other` along `axis`.
    ///
    /// The compiler adds fixed lengths up to 1024. For more, use [`cat_to`](Self::cat_to); for a
    /// generic axis, [`cat_all`](Self::cat_all).
    #[inline]
    #[track_caller]
    pub fn cat<A, const K: i64, R: AxisAt<K>, U: DType, E: Device, Sum: Dim>(
        &self,
        other: &Tensor<R, U, E>,
        _axis: A,
    ) -> Tensor<S::With<Sum>, Promoted<T, U>, D::Out>
    where
        S: Has<A, K, Dim: Join<R::Dim, Sum>, Without: Flush<R::Without>>,
        T: Promote<U, AnyShape, AnyShape>,
        D: SameDevice<E>,
    {
        cat_pair::<R, _, _, _>([&self.handle, &other.handle], K, || Ok(())).or_panic()
    }

    /// As [`cat`](Self::cat), for any lengths: [`total!`](crate::total!) names their sum.
    ///
    /// ```
    /// use typetorch::prelude::*;
    ///
    /// let words: Tensor<S2<50257, 2>, f32, Cpu> = Tensor::zeros(Cpu);
    /// let extra: Tensor<S2<3, 2>, f32, Cpu> = Tensor::zeros(Cpu);
    /// let all: Tensor<S2<50260, 2>, f32, Cpu> = words.cat_to(&extra, At::<0>, total!(50260));
    /// assert_eq!(all.shape(), [50260, 2]);
    /// ```
    #[track_caller]
    pub fn cat_to<A, const K: i64, const N: usize, R: AxisAt<K>, U: DType, E: Device>(
        &self,
        other: &Tensor<R, U, E>,
        _axis: A,
        _total: PhantomData<Joined<S::Dim, R::Dim, N>>,
    ) -> Tensor<S::With<Const<N>>, Promoted<T, U>, D::Out>
    where
        S: Has<A, K, Without: Flush<R::Without>>,
        T: Promote<U, AnyShape, AnyShape>,
        D: SameDevice<E>,
    {
        cat_pair::<R, _, _, _>([&self.handle, &other.handle], K, || {
            let (a, b) = (self.handle.length(K)?, other.handle.length(K)?);
            if a + b != N as i64 {
                let sum = format!("{a} + {b} is {}, not {N}", a + b);
                return Err(shape_error(format!("cannot concatenate: {sum}")));
            }
            Ok(())
        })
        .or_panic()
    }

    /// Any number of tensors, one after another along `axis`, which becomes run-time sized.
    #[track_caller]
    pub fn cat_all<'a, A, const K: i64>(
        parts: impl IntoIterator<Item = &'a Self>,
        axis: A,
    ) -> Tensor<S::With<<S::Dim as Dim>::Resized>, T, D>
    where
        S: Has<A, K>,
        D: 'a,
    {
        Self::try_cat_all(parts, axis).or_panic()
    }

    /// As [`cat_all`](Self::cat_all), with an error if there are no parts or they do not match.
    pub fn try_cat_all<'a, A, const K: i64>(
        parts: impl IntoIterator<Item = &'a Self>,
        _axis: A,
    ) -> Result<Tensor<S::With<<S::Dim as Dim>::Resized>, T, D>>
    where
        S: Has<A, K>,
        D: 'a,
    {
        join("cat", &handles(parts), Some(K), |parts| tch::Tensor::f_cat(parts, K))
    }

    /// `N` tensors along a new axis, which will be at `position`.
    #[track_caller]
    pub fn stack<const K: i64, const N: usize>(
        parts: [&Self; N],
        _position: At<K>,
    ) -> Tensor<S::With<Const<N>>, T, D>
    where
        S: InsertAt<K>,
    {
        join("stack", &handles(parts), None, |parts| tch::Tensor::f_stack(parts, K)).or_panic()
    }

    /// Any number of tensors along a new run-time axis, which will be at `position`.
    #[track_caller]
    pub fn stack_all<'a, const K: i64>(
        parts: impl IntoIterator<Item = &'a Self>,
        position: At<K>,
    ) -> Tensor<S::With<Dyn>, T, D>
    where
        S: InsertAt<K>,
        D: 'a,
    {
        Self::try_stack_all(parts, position).or_panic()
    }

    /// As [`stack_all`](Self::stack_all), with an error if there are no parts or they differ.
    pub fn try_stack_all<'a, const K: i64>(
        parts: impl IntoIterator<Item = &'a Self>,
        _position: At<K>,
    ) -> Result<Tensor<S::With<Dyn>, T, D>>
    where
        S: InsertAt<K>,
        D: 'a,
    {
        join("stack", &handles(parts), None, |parts| tch::Tensor::f_stack(parts, K))
    }
}
