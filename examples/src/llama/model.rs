//! The network. Its fields have the names that transformers gives them.

use typetorch::nn::{self, EmbeddingOf, LinearOf, LoraLinearOf, RmsNormOf};
use typetorch::prelude::*;
use typetorch::{Checkpoint, Result};

use super::Config;
use super::rope::{Rope, Rotation};

/// The positions in a text.
#[derive(Axis, Debug)]
pub struct Seq;
/// The tokens that a checkpoint knows.
#[derive(Axis, Debug)]
pub struct Vocab;
/// The features of a position.
#[derive(Axis, Debug)]
pub struct Hidden;
#[derive(Axis)]
struct Inner;
#[derive(Axis)]
pub(super) struct Heads;
#[derive(Axis)]
pub(super) struct Head;

/// Logits are the largest activation, so in training only this many positions have theirs at a time.
pub(super) const PIECE: usize = 256;

/// A batch of texts.
pub type Tokens<D> = Tensor<shape![Batch, Seq], i64, D>;
type States<D, T> = Tensor<shape![Batch, Seq, Hidden], T, D>;
type Logits<N, D> = Tensor<(N, Vocab), f32, D>;
pub(super) type ByHead<D, T> = Tensor<shape![Batch, Heads, Seq, Head], T, D>;

/// A Llama with its language-model head.
#[derive(ToDevice, Replicate, Parameters)]
pub struct Llama<D: Device, T: Float = f32> {
    #[typetorch(rename = "model.embed_tokens")]
    embed_tokens: Stage<EmbeddingOf<Vocab, Hidden, D, T>>,
    #[typetorch(rename = "model.layers")]
    layers: Vec<Stage<Layer<D, T>>>,
    #[typetorch(flatten)]
    output: Stage<Output<D, T>>,
    #[typetorch(transient)]
    rope: Rope<D>,
    #[typetorch(skip)]
    pub(super) config: Config,
    device: D,
}

#[derive(ToDevice, Parameters)]
struct Output<D: Device, T: Float> {
    #[typetorch(rename = "model.norm")]
    norm: RmsNormOf<Hidden, D, T>,
    lm_head: LinearOf<Hidden, Vocab, D, T>,
}

#[derive(ToDevice, Parameters)]
struct Layer<D: Device, T: Float> {
    self_attn: Attention<D, T>,
    mlp: Mlp<D, T>,
    input_layernorm: RmsNormOf<Hidden, D, T>,
    post_attention_layernorm: RmsNormOf<Hidden, D, T>,
}

#[derive(ToDevice, Parameters)]
struct Attention<D: Device, T: Float> {
    q_proj: LoraLinearOf<Hidden, Dyn, D, T>,
    k_proj: LinearOf<Hidden, Dyn, D, T>,
    v_proj: LoraLinearOf<Hidden, Dyn, D, T>,
    o_proj: LinearOf<Dyn, Hidden, D, T>,
    head_dim: usize,
    dropout: nn::Dropout,
}

#[derive(ToDevice, Parameters)]
struct Mlp<D: Device, T: Float> {
    gate_proj: LinearOf<Hidden, Inner, D, T>,
    up_proj: LinearOf<Hidden, Inner, D, T>,
    down_proj: LinearOf<Inner, Hidden, D, T>,
}

/// One layer's keys and values for the text so far. They are allocated once, at the first step.
#[derive(ToDevice)]
pub struct Cache<D: Device, T: Float = f32> {
    stored: Option<[ByHead<D, T>; 2]>,
    length: usize,
    capacity: usize,
}

impl<D: Device, T: Float> Llama<D, T> {
    /// The last states for `tokens`. They continue the text in `caches`, unless there are none.
    pub fn forward(&self, tokens: &Tokens<D>, caches: &mut [Cache<D, T>]) -> Result<States<D, T>> {
        let mut x = self.embed_tokens.run(tokens, |table, tokens| table.forward(tokens))?;
        let start = caches.first().map_or(0, |cache| cache.length);
        let rotation = self.rope.at(start..start + tokens.size(Seq), &x);
        let mut caches = caches.iter_mut();
        for layer in &self.layers {
            x = layer.run((&x, &rotation, caches.next()), |layer, (x, rotation, cache)| {
                layer.forward(x, rotation, cache)
            })?;
        }
        Ok(x)
    }

    /// The logits of the token that follows each text's `states`.
    pub fn next_logits(&self, states: &States<D, T>) -> Result<Logits<Batch, D>> {
        self.output.run(&states.select(Seq, -1), |output, x| output.forward(x))
    }

    /// The mean cross-entropy of each of `tokens` but a text's first, given those before it.
    pub fn loss(&self, tokens: &Tokens<D>) -> Result<Tensor<(), f32, D>> {
        let length = tokens.size(Seq) - 1;
        let count = tokens.size(Batch) * length;
        let states =
            self.forward(&tokens.narrow(Seq, 0, length), &mut [])?.reshape(to![Dyn, Hidden]);
        let targets = tokens.narrow(Seq, 1, length).reshape(to![Dyn]);
        let mut sum = Tensor::<(), f32, D>::zeros(self.device);
        for start in (0..count).step_by(PIECE) {
            let rows = PIECE.min(count - start);
            let piece = (states.narrow(At::<0>, start, rows), targets.narrow(At::<0>, start, rows));
            sum += self.output.run(piece, |output, (x, targets)| {
                output.forward(&x).cross_entropy_with(&targets, nn::CrossEntropy::sum())
            })?;
        }
        Ok(sum / count as f64)
    }

    /// A cache for each layer, with room for `capacity` positions.
    pub fn caches(&self, capacity: usize) -> Vec<Cache<D, T>> {
        self.layers.iter().map(|_| Cache { stored: None, length: 0, capacity }).collect()
    }

    /// `ids` as `rows` texts of one length, on the model's device.
    pub fn batch(&self, ids: &[u32], rows: usize) -> Result<Tokens<D>> {
        let ids: Vec<i64> = ids.iter().map(|&id| id.into()).collect();
        Tensor::from_slice_sized([rows, ids.len() / rows], &ids, self.device)
    }
}

impl<D: Device + 'static, T: Float> Llama<D, T> {
    /// Freezes the model, and gives its queries and values LoRA adapters, as peft does.
    pub fn add_adapters(&mut self, rank: usize, alpha: f64, dropout: f64) -> Result<()> {
        self.freeze("")?;
        self.visit_modules(|_, layer: &mut LoraLinearOf<Hidden, Dyn, D, T>| {
            layer.add_adapter(rank, alpha, dropout)
        })
    }
}

impl<D: Device, T: Float> Output<D, T> {
    fn forward<N: Dim>(&self, x: &Tensor<(N, Hidden), T, D>) -> Logits<N, D> {
        self.lm_head.forward(&self.norm.forward(x)).cast()
    }
}

impl<D: Device, T: Float> Layer<D, T> {
    fn forward(
        &self,
        x: &States<D, T>,
        rotation: &Rotation<D, T>,
        cache: Option<&mut Cache<D, T>>,
    ) -> States<D, T> {
        let x = x + self.self_attn.forward(&self.input_layernorm.forward(x), rotation, cache);
        &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x))
    }
}

impl<D: Device, T: Float> Attention<D, T> {
    fn forward(
        &self,
        x: &States<D, T>,
        rotation: &Rotation<D, T>,
        cache: Option<&mut Cache<D, T>>,
    ) -> States<D, T> {
        let projected = [self.q_proj.forward(x), self.k_proj.forward(x), self.v_proj.forward(x)];
        let [q, k, v] = projected.map(|all| {
            all.reshape(to![Batch, Seq, Heads, Head = self.head_dim]).transpose(Seq, Heads)
        });
        let (q, k) = (rotation.apply(&q), rotation.apply(&k));
        let [k, v] = match cache {
            Some(cache) => cache.append([k, v]),
            None => [k, v],
        };
        let options =
            nn::Attention::new().causal().dropout(self.dropout.p, self.dropout.mode.is_training());
        let mixed = q.attend(&k, &v, options).transpose(Heads, Seq);
        self.o_proj.forward(&mixed.reshape(to![Batch, Seq, Dyn]))
    }
}

impl<D: Device, T: Float> Mlp<D, T> {
    fn forward(&self, x: &States<D, T>) -> States<D, T> {
        self.down_proj.forward(&(self.gate_proj.forward(x).silu() * self.up_proj.forward(x)))
    }
}

impl<D: Device, T: Float> Cache<D, T> {
    /// Stores the keys and values of further positions, and returns those of all.
    fn append(&mut self, new: [ByHead<D, T>; 2]) -> [ByHead<D, T>; 2] {
        let (start, count) = (self.length, new[0].size(Seq));
        let with_room = |new: &ByHead<D, T>| new.pad(Seq, 0, self.capacity - count, 0);
        let stored = self.stored.get_or_insert_with(|| new.each_ref().map(with_room));
        stored.iter().zip(&new).for_each(|(all, new)| all.slice_assign_(Seq, start, new));
        self.length += count;
        stored.each_ref().map(|all| all.narrow(Seq, 0, self.length))
    }
}

fn linear<I: Dim, O: Dim, D: Device, T: Float>(
    [inputs, outputs]: [usize; 2],
    bias: bool,
    device: D,
) -> LinearOf<I, O, D, T> {
    let new = if bias { LinearOf::new_sized } else { LinearOf::without_bias_sized };
    new(inputs, outputs, device)
}

impl<D: Device, T: Float> Llama<D, T> {
    /// A model with random weights.
    pub fn new(config: &Config, device: D) -> Self {
        let Config { vocab_size, hidden_size: hidden, intermediate_size: inner, .. } = *config;
        let (head_dim, [heads, shared_heads]) = (config.head_dim(), config.heads());
        let norm =
            || RmsNormOf { eps: config.rms_norm_eps, ..RmsNormOf::new_sized(hidden, device) };
        let layer = |_| Layer {
            self_attn: Attention {
                q_proj: linear([hidden, heads * head_dim], config.attention_bias, device).into(),
                k_proj: linear([hidden, shared_heads * head_dim], config.attention_bias, device),
                v_proj: linear([hidden, shared_heads * head_dim], config.attention_bias, device)
                    .into(),
                o_proj: linear([heads * head_dim, hidden], config.attention_bias, device),
                head_dim,
                dropout: nn::Dropout::new(config.attention_dropout),
            },
            mlp: Mlp {
                gate_proj: linear([hidden, inner], config.mlp_bias, device),
                up_proj: linear([hidden, inner], config.mlp_bias, device),
                down_proj: linear([inner, hidden], config.mlp_bias, device),
            },
            input_layernorm: norm(),
            post_attention_layernorm: norm(),
        };
        let embed_tokens = EmbeddingOf::new_sized(vocab_size, hidden, device);
        let lm_head = match config.tie_word_embeddings {
            true => LinearOf { weight: embed_tokens.weight.tied(), bias: None },
            false => linear([hidden, vocab_size], false, device),
        };
        Self {
            embed_tokens: Stage::new(embed_tokens),
            layers: (0..config.num_hidden_layers).map(layer).map(Stage::new).collect(),
            output: Stage::new(Output { norm: norm(), lm_head }),
            rope: Rope::new(config, device),
            device,
            config: config.clone(),
        }
    }

    /// The model that `weights` holds.
    pub fn load(config: &Config, weights: Checkpoint<'_>, device: D) -> anyhow::Result<Self> {
        config.expect_room_in(&weights)?;
        // Older checkpoints keep the rotary frequencies beside the weights.
        Ok(weights.ignore("**.rotary_emb").build(|| Self::new(config, device))?)
    }
}
