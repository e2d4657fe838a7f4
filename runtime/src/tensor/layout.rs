//! Rearranging axes, and changing how elements are stored.

use super::Tensor;
use super::call::{OrPanic, apply, shape_error};
use crate::device::Device;
use crate::dtype::DType;
use crate::sealed::Sealed;
use crate::shape::broadcast::Broadcast;
use crate::shape::locate::{AxisAt, Has, InsertAt, Permute};
use crate::shape::matmul::Transpose;
use crate::shape::same::SameDim;
use crate::shape::{At, One, Shape, check};

type AxisOf<S, const K: i64> = <S as AxisAt<K>>::Dim;
type Replaced<S, const K: i64, X> = <S as AxisAt<K>>::With<X>;

impl<S: Shape, T: DType, D: Device> Tensor<S, T, D> {
    /// A view with two axes swapped.
    #[inline]
    #[track_caller]
    #[allow(clippy::type_complexity)]
    pub fn transpose<A, B, const J: i64, const K: i64>(
        &self,
        _first: A,
        _second: B,
    ) -> Tensor<Replaced<Replaced<S, J, AxisOf<S, K>>, K, AxisOf<S, J>>, T, D>
    where
        S: Has<A, J> + Has<B, K>,
        Replaced<S, J, AxisOf<S, K>>: AxisAt<K>,
    {
        self.unary("transpose", |x| x.f_transpose(J, K))
    }

    /// A view with the last two axes swapped.
    #[inline]
    #[track_caller]
    pub fn t(&self) -> Tensor<<S as Transpose>::Out, T, D>
    where
        S: Transpose,
    {
        self.unary("t", |x| x.f_transpose(-2, -1))
    }

    /// A view with the axes in the given order: `x.permute((Batch, At::<2>, Seq))`.
    #[inline]
    #[track_caller]
    pub fn permute<Order, Found: Sealed>(
        &self,
        _order: Order,
    ) -> Tensor<<S as Permute<Order, Found>>::Out, T, D>
    where
        S: Permute<Order, Found>,
    {
        const { check::permutation(S::POSITIONS) };
        self.unary("permute", |x| x.f_permute(S::POSITIONS))
    }

    /// A view with a new axis, [`One`], which will be at `position`.
    #[inline]
    #[track_caller]
    pub fn unsqueeze<const K: i64>(&self, _position: At<K>) -> Tensor<S::With<One>, T, D>
    where
        S: InsertAt<K>,
    {
        self.unary("unsqueeze", |x| x.f_unsqueeze(K))
    }

    /// A view without `axis`, whose length must be 1.
    #[track_caller]
    pub fn squeeze<A, const K: i64>(&self, _axis: A) -> Tensor<S::Without, T, D>
    where
        S: Has<A, K>,
        <S::Dim as crate::Dim>::Size: SameDim<One>,
    {
        apply("squeeze", &[&self.handle], || match self.handle.length(K)? {
            1 => Ok(self.as_tch().f_squeeze_dim(K)?),
            size => Err(shape_error(format!("axis `{size}` does not match axis `One`"))),
        })
        .or_panic()
    }

    /// A view that repeats this tensor, by broadcasting, until it has `other`'s shape.
    #[track_caller]
    pub fn expand_as<R: Shape, U: DType, E: Device>(
        &self,
        other: &Tensor<R, U, E>,
    ) -> Tensor<R, T, D>
    where
        S: Broadcast<R>,
    {
        self.expand(other.shape())
    }

    /// The lower triangle of the last two axes, up to `diagonal` places above the main diagonal.
    #[track_caller]
    pub fn tril(&self, diagonal: i64) -> Self
    where
        S: Transpose,
    {
        self.unary("tril", |x| x.f_tril(diagonal))
    }

    /// The upper triangle of the last two axes, from `diagonal` places above the main diagonal.
    #[track_caller]
    pub fn triu(&self, diagonal: i64) -> Self
    where
        S: Transpose,
    {
        self.unary("triu", |x| x.f_triu(diagonal))
    }

    /// The elements stored in row-major order. It copies only if they are not.
    #[track_caller]
    pub fn contiguous(&self) -> Self {
        self.unary("contiguous", tch::Tensor::f_contiguous)
    }

    /// The elements stored as coordinates and values, without the zeros. The type stays the same.
    #[track_caller]
    pub fn to_sparse(&self) -> Self {
        self.unary("to_sparse", |x| match x.is_sparse() {
            true => Ok(x.shallow_clone()),
            false => x.f_to_sparse_sparse_dim(x.dim() as i64),
        })
    }

    /// The elements stored in full. It copies only if they are sparse.
    #[track_caller]
    pub fn to_dense(&self) -> Self {
        self.unary("to_dense", |x| x.f_to_dense(None, false))
    }

    /// Whether the elements are stored as coordinates and values.
    pub fn is_sparse(&self) -> bool {
        self.as_tch().is_sparse()
    }
}
