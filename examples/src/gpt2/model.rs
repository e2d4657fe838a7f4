//! The network. Its fields have the names that the published checkpoints use.

use typetorch::nn::{EmbeddingOf, LayerNorm, LinearOf};
use typetorch::prelude::*;

use super::Config;

pub(super) const WIDTH: usize = 768;
pub(super) const HEADS: usize = 12;
pub(super) const INNER: usize = 4 * WIDTH;
const HEAD: usize = WIDTH / HEADS;

/// The positions in a text.
#[derive(Axis, Debug)]
pub struct Seq;

/// The tokens that a checkpoint knows.
#[derive(Axis, Debug)]
pub struct Vocab;

type Hidden<T, D> = Tensor<shape![Batch, Seq, { WIDTH }], T, D>;
type Heads<T, D> = Tensor<shape![Batch, { HEADS }, Seq, { HEAD }], T, D>;
type KeysAndValues<T, D> = Option<(Heads<T, D>, Heads<T, D>)>;

/// GPT-2 with its language-model head, which is tied to the token embedding.
#[derive(ToDevice, Replicate, Parameters)]
pub struct Gpt2<D: Device, T: Float = f32> {
    wte: EmbeddingOf<Vocab, Const<WIDTH>, D, T>,
    wpe: EmbeddingOf<Seq, Const<WIDTH>, D, T>,
    h: Vec<Block<D, T>>,
    ln_f: LayerNorm<WIDTH, D, T>,
    lm_head: LinearOf<Const<WIDTH>, Vocab, D, T>,
}

#[derive(ToDevice, Parameters)]
struct Block<D: Device, T: Float> {
    ln_1: LayerNorm<WIDTH, D, T>,
    attn: Attention<D, T>,
    ln_2: LayerNorm<WIDTH, D, T>,
    mlp: Mlp<D, T>,
}

#[derive(ToDevice, Parameters)]
struct Attention<D: Device, T: Float> {
    c_attn: Conv1d<WIDTH, { 3 * WIDTH }, D, T>,
    c_proj: Conv1d<WIDTH, WIDTH, D, T>,
}

#[derive(ToDevice, Parameters)]
struct Mlp<D: Device, T: Float> {
    c_fc: Conv1d<WIDTH, INNER, D, T>,
    c_proj: Conv1d<INNER, WIDTH, D, T>,
}

/// GPT-2's linear layer, which keeps one row for each input.
#[derive(ToDevice, Parameters)]
struct Conv1d<const I: usize, const O: usize, D: Device, T: Float> {
    weight: Parameter<S2<I, O>, T, D>,
    bias: Parameter<S1<O>, T, D>,
}

/// Each block's keys and values for the text so far, so that a step reads only its new tokens.
#[derive(ToDevice)]
pub struct Cache<D: Device, T: Float = f32> {
    blocks: Vec<KeysAndValues<T, D>>,
    length: usize,
}

impl<D: Device, T: Float> Default for Cache<D, T> {
    fn default() -> Self {
        Self { blocks: Vec::new(), length: 0 }
    }
}

impl<D: Device, T: Float> Gpt2<D, T> {
    /// The logits of the token that follows each row of `tokens`, which continue the text in
    /// `cache`.
    pub fn forward(
        &self,
        tokens: &Tensor<shape![Batch, Seq], i64, D>,
        cache: &mut Cache<D, T>,
    ) -> Tensor<shape![Batch, Vocab], T, D> {
        let positions = self.wpe.weight.narrow(Seq, cache.length, tokens.size(Seq));
        cache.length += tokens.size(Seq);
        cache.blocks.resize_with(self.h.len(), || None);

        let mut x = self.wte.forward(tokens) + positions;
        for (block, past) in self.h.iter().zip(&mut cache.blocks) {
            x += block.attn.forward(&block.ln_1.forward(&x), past);
            x += block.mlp.forward(&block.ln_2.forward(&x));
        }
        self.lm_head.forward(&self.ln_f.forward(&x.select(Seq, -1)))
    }
}

impl<D: Device, T: Float> Attention<D, T> {
    fn forward(&self, x: &Hidden<T, D>, past: &mut KeysAndValues<T, D>) -> Hidden<T, D> {
        let [q, mut k, mut v] =
            self.c_attn.forward(x).split(Last, Const::<WIDTH>).map(|part| {
                part.reshape(to![Batch, Seq, { HEADS }, { HEAD }]).transpose(Seq, At::<2>)
            });
        if let Some((keys, values)) = past {
            (k, v) = (keys.cat(&k, Seq), values.cat(&v, Seq));
        }
        let y = q.causal_attention(&k, &v).transpose(At::<1>, Seq);
        *past = Some((k, v));
        self.c_proj.forward(&y.reshape(to![Batch, Seq, { WIDTH }]))
    }
}

impl<D: Device, T: Float> Mlp<D, T> {
    fn forward(&self, x: &Hidden<T, D>) -> Hidden<T, D> {
        self.c_proj.forward(&self.c_fc.forward(x).gelu_tanh())
    }
}

impl<const I: usize, const O: usize, D: Device, T: Float> Conv1d<I, O, D, T> {
    fn forward(
        &self,
        x: &Tensor<shape![Batch, Seq, { I }], T, D>,
    ) -> Tensor<shape![Batch, Seq, { O }], T, D> {
        x.matmul(&self.weight) + &self.bias
    }

    fn zeros(device: D) -> typetorch::Result<Self> {
        Ok(Self { weight: zeros([I, O], device)?, bias: zeros([O], device)? })
    }
}

fn zeros<S: Shape, T: Float, D: Device>(
    sizes: impl AsRef<[usize]>,
    device: D,
) -> typetorch::Result<Parameter<S, T, D>> {
    Tensor::try_zeros(sizes, device).map(Parameter::new)
}

impl<D: Device, T: Float> Gpt2<D, T> {
    /// A model of zeros, ready to load a checkpoint; or an error if `device` cannot hold it.
    pub fn zeros(config: &Config, device: D) -> typetorch::Result<Self> {
        let norm = || LayerNorm { eps: config.layer_norm_epsilon, ..LayerNorm::new(device) };
        let block = |_| {
            let attn = Attention { c_attn: Conv1d::zeros(device)?, c_proj: Conv1d::zeros(device)? };
            let mlp = Mlp { c_fc: Conv1d::zeros(device)?, c_proj: Conv1d::zeros(device)? };
            Ok(Block { ln_1: norm(), attn, ln_2: norm(), mlp })
        };
        let words = zeros([config.vocab_size, WIDTH], device)?;
        Ok(Self {
            lm_head: LinearOf { weight: words.tied(), bias: None },
            wte: EmbeddingOf { weight: words },
            wpe: EmbeddingOf { weight: zeros([config.n_positions, WIDTH], device)? },
            h: (0..config.n_layer).map(block).collect::<typetorch::Result<_>>()?,
            ln_f: norm(),
        })
    }

    /// The most tokens that the model can read.
    pub fn context(&self) -> usize {
        self.wpe.weight.size(Seq)
    }

    /// How many tokens the model knows.
    pub fn vocabulary(&self) -> usize {
        self.wte.weight.size(Vocab)
    }

    /// `ids` as a batch of one text, on the model's device.
    pub fn batch(&self, ids: &[u32]) -> typetorch::Result<Tensor<shape![Batch, Seq], i64, D>> {
        let ids: Vec<i64> = ids.iter().map(|&id| id.into()).collect();
        Tensor::from_slice_sized([1, ids.len()], &ids, self.wte.weight.device())
    }
}
