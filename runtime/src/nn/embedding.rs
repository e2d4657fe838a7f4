//! The lookup table.

use super::init::length;
use crate::{AnyDevice, At, Const, Device, Dim, Float, Parameter, Shape, StaticDim, Tensor};
use crate::{Parameters, Replicate, ToDevice};

/// A table of `N` vectors of length `W`.
pub type Embedding<const N: usize, const W: usize, D = AnyDevice, T = f32> =
    EmbeddingOf<Const<N>, Const<W>, D, T>;

/// An [`Embedding`] whose rows are the axis `N` and whose vectors are the axis `W`.
///
/// ```
/// use typetorch::{nn::Embedding, prelude::*};
///
/// let table = Embedding::<100, 8, Cpu>::new(Cpu);
/// assert_eq!(table.forward(&Tensor::from_array([3_i64, 1], Cpu)).shape(), [2, 8]);
/// ```
///
/// # Panics
/// `forward` panics on an index that is out of range.
#[derive(Debug, ToDevice, Replicate, Parameters)]
pub struct EmbeddingOf<N: Dim, W: Dim, D: Device = AnyDevice, T: Float = f32> {
    /// One row for each index.
    pub weight: Parameter<(N, W), T, D>,
}

impl<N: StaticDim, W: StaticDim, D: Device, T: Float> EmbeddingOf<N, W, D, T> {
    /// A table of standard normal samples.
    #[track_caller]
    pub fn new(device: D) -> Self {
        Self::new_sized(length::<N>(), length::<W>(), device)
    }
}

impl<N: Dim, W: Dim, D: Device, T: Float> EmbeddingOf<N, W, D, T> {
    /// As [`new`](Self::new), given the lengths of the axes.
    #[track_caller]
    pub fn new_sized(rows: usize, width: usize, device: D) -> Self {
        Self { weight: Parameter::normal_sized([rows, width], 1.0, device) }
    }

    /// This table with a row for padding, which is zeroed and does not train.
    ///
    /// # Panics
    /// If there is no such row.
    #[track_caller]
    pub fn padding_idx(self, row: usize) -> PaddedEmbeddingOf<N, W, D, T> {
        self.weight.detach().select(At::<0>, row).fill_(0);
        PaddedEmbeddingOf { weight: self.weight, padding_idx: row }
    }

    /// The vector of each index, as a new last axis.
    #[track_caller]
    pub fn forward<S: Shape>(&self, indices: &Tensor<S, i64, D>) -> Tensor<S::Append<W>, T, D> {
        self.weight.embedding(indices)
    }
}

/// An [`Embedding`] with a row for padding. [`padding_idx`](EmbeddingOf::padding_idx) makes it.
pub type PaddedEmbedding<const N: usize, const W: usize, D = AnyDevice, T = f32> =
    PaddedEmbeddingOf<Const<N>, Const<W>, D, T>;

/// A [`PaddedEmbedding`] whose rows are the axis `N` and whose vectors are the axis `W`.
#[derive(Debug, ToDevice, Replicate, Parameters)]
pub struct PaddedEmbeddingOf<N: Dim, W: Dim, D: Device = AnyDevice, T: Float = f32> {
    /// One row for each index.
    pub weight: Parameter<(N, W), T, D>,
    /// The row that a lookup gives no gradient.
    pub padding_idx: usize,
}

impl<N: Dim, W: Dim, D: Device, T: Float> PaddedEmbeddingOf<N, W, D, T> {
    /// The vector of each index, as a new last axis.
    #[track_caller]
    pub fn forward<S: Shape>(&self, indices: &Tensor<S, i64, D>) -> Tensor<S::Append<W>, T, D> {
        self.weight.padded_embedding(indices, self.padding_idx)
    }
}
