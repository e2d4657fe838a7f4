//! Writes to a tensor's elements. None changes its shape, dtype or device, so its type stays true.

use super::call::{OrPanic, dtype_error, run, shape_error};
use super::index::{Bounds, expect_span};
use super::operand::explain;
use super::{Handle, Tensor};
use crate::device::Device;
use crate::device::same::SameDevice;
use crate::dtype::promote::SameDType;
use crate::dtype::{DType, Float, Number};
use crate::error::Result;
use crate::shape::broadcast::Broadcast;
use crate::shape::length::saturate;
use crate::shape::locate::{AxisAt, Has};
use crate::shape::same::SameShape;
use crate::shape::{Dim, Shape};
use crate::sys::sizes::sizes;
use crate::sys::{inspect::inspect, number};

/// Runs `op` on a handle on the first of `inputs`, if that may be written. The second, if it
/// `has_values`, must have its dtype.
#[inline]
pub(super) fn write(
    name: &str,
    inputs: &[&Handle],
    has_values: bool,
    op: impl FnOnce(&mut tch::Tensor) -> Result<()>,
) -> Result<()> {
    run(name, inputs, || {
        let target = inspect(&inputs[0].tch)?;
        target.expect_writable()?;
        if has_values
            && target.kind()? != inputs[1].tch.f_kind()?
            && let Some(error) = dtype_error(&inputs[0].tch, &inputs[1].tch)
        {
            return Err(error);
        }
        op(&mut inputs[0].tch.shallow_clone())
    })
}

/// Succeeds if `values` has the sizes of `target`, but for `length` at `position`.
fn expect_part(target: &Handle, position: i64, length: i64, values: &Handle) -> Result<()> {
    target.length(position)?;
    let (mut expected, found) = (sizes(&target.tch)?, sizes(&values.tch)?);
    let axis = position.rem_euclid(expected.len() as i64) as usize;
    expected[axis] = length;
    if expected == found {
        return Ok(());
    }
    Err(shape_error(format!("shape `{expected:?}` does not match shape `{found:?}`")))
}

/// For each of `indices`, which are below `size`: the position along `axis` of the last that equals it,
/// and whether that is its own.
///
/// Kernels write repeated indices in any order, and give each of their values the gradient. So the
/// earlier ones are first replaced by copies of the last, without history.
fn last_alike(
    indices: &tch::Tensor,
    axis: i64,
    size: i64,
) -> Result<(tch::Tensor, tch::Tensor), tch::TchError> {
    let positions = indices.f_ones_like()?.f_cumsum(axis, None)?.f_sub(&indices.f_ones_like()?)?;
    let mut sizes = indices.size();
    let along = axis.rem_euclid(sizes.len() as i64) as usize;
    sizes[along] = size;
    let mut latest = tch::Tensor::f_zeros(sizes, (tch::Kind::Int64, indices.device()))?;
    let latest = latest.f_internal_scatter_reduce_(axis, indices, &positions, "amax", true)?;
    let last = latest.f_gather(axis, indices, false)?;
    let is_last = last.f_eq_tensor(&positions)?;
    Ok((last, is_last))
}

/// These write in place, as PyTorch's do: every view and handle shows the result, and autograd records
/// it, so a parameter is written under [`no_grad`](crate::no_grad). A weight that threads share is refused.
impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// Takes the elements of `source`, which broadcasts to this shape.
    #[track_caller]
    pub fn copy_<R: Shape, U: DType, E: Device>(&self, source: &Tensor<R, U, E>)
    where
        S: Broadcast<R>,
        T: SameDType<U>,
        D: SameDevice<E>,
    {
        let inputs = [&self.handle, &source.handle];
        let op = |x: &mut tch::Tensor| {
            x.f_copy_(source.as_tch()).map_err(|error| explain(&inputs, error.into()))
        };
        write("copy_", &inputs, true, op).or_panic();
    }

    /// Sets every element to `value`.
    #[track_caller]
    #[doc(alias("zero_"))]
    pub fn fill_(&self, value: impl Into<Number>) {
        write("fill_", &[&self.handle], false, |x| number::fill(x, value.into()).map(drop))
            .or_panic();
    }

    /// Sets the elements where `mask`, which broadcasts to this shape, is true: `x[mask] = value`.
    #[track_caller]
    pub fn masked_fill_<M: Shape, B: SameDType<bool>, E: Device>(
        &self,
        mask: &Tensor<M, B, E>,
        value: impl Into<Number>,
    ) where
        S: Broadcast<M>,
        D: SameDevice<E>,
    {
        let inputs = [&self.handle, &mask.handle];
        let op = |x: &mut tch::Tensor| {
            let filled = number::masked_fill_in_place(x, mask.as_tch(), value.into());
            filled.map(drop).map_err(|error| explain(&inputs, error))
        };
        write("masked_fill_", &inputs, false, op).or_panic();
    }

    /// Moves each element the share `weight` of the way to that of `end`, which broadcasts to this shape.
    #[track_caller]
    pub fn lerp_<R: Shape, U: DType, E: Device>(&self, end: &Tensor<R, U, E>, weight: f64)
    where
        S: Broadcast<R>,
        T: Float + SameDType<U>,
        D: SameDevice<E>,
    {
        let inputs = [&self.handle, &end.handle];
        let op = |x: &mut tch::Tensor| {
            let moved = number::lerp_in_place(x, end.as_tch(), weight.into());
            moved.map(drop).map_err(|error| explain(&inputs, error))
        };
        write("lerp_", &inputs, true, op).or_panic();
    }

    /// Writes `values` along `axis` from `start` on: `x[:, start:start + n] = values`.
    ///
    /// ```
    /// use typetorch::prelude::*;
    ///
    /// let cache = Tensor::<S2<1, 4>, f32, _>::zeros(Cpu);
    /// cache.slice_assign_(Last, 1, &Tensor::from_array([[7.0_f32, 8.0]], Cpu));
    /// assert_eq!(cache.to_array(), [[0.0, 7.0, 8.0, 0.0]]);
    /// ```
    #[track_caller]
    pub fn slice_assign_<A, const K: i64, R: AxisAt<K>, U: DType, E: Device>(
        &self,
        _axis: A,
        start: usize,
        values: &Tensor<R, U, E>,
    ) where
        S: Has<A, K, Without: SameShape<R::Without>>,
        T: SameDType<U>,
        D: SameDevice<E>,
    {
        write("slice_assign_", &[&self.handle, &values.handle], true, |x| {
            let (start, length) = (saturate(start), values.handle.length(K)?);
            expect_part(&self.handle, K, length, &values.handle)?;
            expect_span(&self.handle, K, start, length)?;
            Ok(x.f_narrow(K, start, length)?.f_copy_(values.as_tch())?)
        })
        .or_panic();
    }

    /// Writes the items of `values` along `axis` at `indices`: `x[:, indices] = values`. If an index is
    /// repeated, the last of its items stays.
    #[track_caller]
    #[doc(alias("index_copy_"))]
    pub fn index_put_<A, const K: i64, N: Dim, R: Shape, U: DType>(
        &self,
        _axis: A,
        indices: &Tensor<(N,), i64, D>,
        values: &Tensor<R, U, D>,
    ) where
        S: Has<A, K, With<N>: SameShape<R>>,
        T: SameDType<U>,
    {
        write("index_put_", &[&self.handle, &values.handle, &indices.handle], true, |x| {
            let (size, count) = (self.handle.length(K)?, indices.handle.length(0)?);
            expect_part(&self.handle, K, count, &values.handle)?;
            let (indices, values) = (indices.as_tch(), values.as_tch());
            let op = || {
                let agreed = (count > 1).then(|| {
                    let (last, is_last) = last_alike(indices, 0, size)?;
                    let mut along = vec![1; values.dim()];
                    along[K.rem_euclid(values.dim() as i64) as usize] = count;
                    values.f_where_self(
                        &is_last.f_view(&*along)?,
                        &values.f_detach()?.f_index_select(K, &last)?,
                    )
                });
                x.f_index_copy_(K, indices, agreed.transpose()?.as_ref().unwrap_or(values))
            };
            Bounds::OnFailure.around(indices, size, None, op).map(drop)
        })
        .or_panic();
    }

    /// PyTorch's `scatter_`, the reverse of [`take_along`](Self::take_along): each of `values` goes where
    /// its index points along `axis`. If an index is repeated, the last of its values stays.
    #[track_caller]
    pub fn scatter_<A, const K: i64, R: AxisAt<K>, U: DType>(
        &self,
        _axis: A,
        indices: &Tensor<R, i64, D>,
        values: &Tensor<R, U, D>,
    ) where
        S: Has<A, K, Without: SameShape<R::Without>>,
        T: SameDType<U>,
    {
        write("scatter_", &[&self.handle, &values.handle, &indices.handle], true, |x| {
            let (size, count) = (self.handle.length(K)?, indices.handle.length(K)?);
            expect_part(&self.handle, K, count, &indices.handle)?;
            expect_part(&self.handle, K, count, &values.handle)?;
            let (indices, values) = (indices.as_tch(), values.as_tch());
            let op = || {
                let agreed = (count > 1).then(|| {
                    let (last, is_last) = last_alike(indices, K, size)?;
                    values.f_where_self(&is_last, &values.f_detach()?.f_gather(K, &last, false)?)
                });
                x.f_scatter_(K, indices, agreed.transpose()?.as_ref().unwrap_or(values))
            };
            Bounds::OnFailure.around(indices, size, None, op).map(drop)
        })
        .or_panic();
    }
}
