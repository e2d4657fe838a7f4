//! Rotary position embeddings: each pair of a head's features turns by an angle that grows with the position.

use std::f32::consts::TAU;
use std::ops::Range;

use serde::Deserialize;
use typetorch::prelude::*;

use super::Config;
use super::model::{ByHead, Head, Seq};

/// How a checkpoint was stretched to longer texts.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(tag = "rope_type", rename_all = "lowercase")]
pub(super) enum Scaling {
    #[default]
    Default,
    Linear {
        factor: f32,
    },
    Llama3 {
        factor: f32,
        low_freq_factor: f32,
        high_freq_factor: f32,
        original_max_position_embeddings: f32,
    },
}

impl Scaling {
    fn apply(self, frequency: f32) -> f32 {
        match self {
            Self::Default => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_max_position_embeddings,
            } => {
                let turns = original_max_position_embeddings * frequency / TAU;
                let unscaled = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (unscaled + (1.0 - unscaled) / factor)
            }
        }
    }
}

/// Each feature's angle for one position. It is negative in the first half, so that the sines have their signs.
#[derive(ToDevice, Parameters)]
pub(super) struct Rope<D: Device>(Tensor<shape![Head], f32, D>);

/// The cosines and sines for some positions.
#[derive(ToDevice)]
pub(super) struct Rotation<D: Device, T: Float>([Tensor<(Seq, Head), T, D>; 2]);

/// One for each pair of features.
pub(super) fn frequencies(config: &Config) -> impl Iterator<Item = f32> + Clone {
    let pairs = config.head_dim() / 2;
    let plain =
        (0..pairs).map(move |pair| config.rope_theta.powf(pair as f32 / pairs as f32).recip());
    plain.map(|frequency| config.rope_scaling.apply(frequency))
}

impl<D: Device> Rope<D> {
    pub fn new(config: &Config, device: D) -> Self {
        let both =
            Vec::from_iter(frequencies(config).map(|first| -first).chain(frequencies(config)));
        Self(Tensor::from_array(both, device).relabel())
    }

    /// The rotation for `positions`, in the dtype of `like`.
    pub fn at<S: Shape, T: Float>(
        &self,
        positions: Range<usize>,
        like: &Tensor<S, T, D>,
    ) -> Rotation<D, T> {
        let positions = positions.start as i64..positions.end as i64;
        let angles =
            Tensor::<(Seq,), f32, D>::arange_over(positions, self.0.device()).outer(&self.0);
        Rotation([angles.cos().cast_like(like), angles.sin().cast_like(like)])
    }
}

impl<D: Device, T: Float> Rotation<D, T> {
    pub fn apply(&self, x: &ByHead<D, T>) -> ByHead<D, T> {
        let [cos, sin] = &self.0;
        x * cos + x.roll(Head, x.size(Head) as i64 / 2) * sin
    }
}
