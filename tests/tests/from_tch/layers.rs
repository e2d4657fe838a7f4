//! Structs of tch's layers derive, move and train.

use typetorch::Result;
use typetorch::interop::nn::{self, Module, ModuleT};
use typetorch::optim::Sgd;
use typetorch::prelude::*;
use typetorch::tch::Kind;
use typetorch::tch::nn::OptimizerConfig;
use typetorch_tests::devices;

/// Every layer has settings that are not the defaults, and that change its output.
#[derive(Debug, ToDevice, Replicate, Parameters)]
struct Net {
    tokens: nn::Embedding,
    line: nn::Conv1D,
    plane: nn::Conv2D,
    batch: nn::BatchNorm,
    up: nn::ConvTranspose2D,
    group: nn::GroupNorm,
    layer: nn::LayerNorm,
    heads: Vec<nn::Linear>,
    id: nn::Id,
}

impl Net {
    fn new(root: &nn::Path) -> Self {
        let line = nn::ConvConfig {
            padding: 1,
            padding_mode: nn::PaddingMode::Circular,
            ..Default::default()
        };
        let plane =
            nn::ConvConfigND { stride: [1, 2], groups: 2, bias: false, ..Default::default() };
        let batch = nn::BatchNormConfig { eps: 0.5, momentum: 0.3, ..Default::default() };
        let up = nn::ConvTransposeConfig { stride: 2, ..Default::default() };
        Self {
            tokens: nn::embedding(
                root / "tokens",
                9,
                8,
                nn::EmbeddingConfig { padding_idx: 2, ..Default::default() },
            ),
            line: nn::conv1d(root / "line", 4, 4, 3, line),
            plane: nn::conv(root / "plane", 2, 4, [1, 2], plane),
            batch: nn::batch_norm2d(root / "batch", 4, batch),
            up: nn::conv_transpose2d(root / "up", 4, 4, 2, up),
            group: nn::group_norm(
                root / "group",
                2,
                4,
                nn::GroupNormConfig { eps: 0.2, ..Default::default() },
            ),
            layer: nn::layer_norm(
                root / "layer",
                vec![4, 8],
                nn::LayerNormConfig { eps: 0.1, ..Default::default() },
            ),
            heads: vec![nn::linear(root / "heads" / 0, 8, 3, Default::default())],
            id: nn::Id(),
        }
    }

    fn loss(&self, train: bool) -> tch::Tensor {
        let tokens = tch::Tensor::arange(8, (Kind::Int64, self.tokens.ws.device())).reshape([2, 4]);
        let x = self.line.forward(&self.tokens.forward(&tokens)).reshape([2, 2, 2, 8]);
        let x = x.apply(&self.plane).apply_t(&self.batch, train).apply(&self.up).apply(&self.group);
        self.id.forward_t(&x.apply(&self.layer).apply(&self.heads[0]), train).square().mean(None)
    }
}

fn store() -> nn::VarStore {
    nn::VarStore::new(tch::Device::Cpu)
}

#[track_caller]
fn assert_close(a: &tch::Tensor, b: &tch::Tensor) {
    let (a, b) = (a.double_value(&[]), b.double_value(&[]));
    assert!((a - b).abs() < 1e-4, "{a} and {b}");
}

#[test]
fn the_names_are_the_var_stores() -> anyhow::Result<()> {
    let (store, folder) = (store(), tempfile::tempdir()?);
    let net = Net::new(&store.root());
    assert_eq!(net.named_parameters().len(), store.trainable_variables().len());

    let path = folder.path().join("net.safetensors");
    store.save(&path)?;
    let mut other = Net::new(&self::store().root());
    other.load(&path)?;
    assert!(other.loss(false).equal(&net.loss(false)));
    Ok(())
}

#[test]
fn moved_and_cast_layers_keep_their_configuration_and_train_as_tch_does() -> Result<()> {
    let store = store();
    let net = Net::new(&store.root());
    let mut copies = net.replicate(&devices()[..])?;
    copies.push(net.to_dtype::<f64>()?);
    assert_eq!(copies.last().unwrap().batch.running_var.kind(), Kind::Double);

    let mut original = nn::Sgd { momentum: 0.9, ..Default::default() }.build(&store, 0.05)?;
    (0..3).for_each(|_| original.backward_step(&net.loss(true)));
    for mut copy in copies {
        let mut optimizer = Sgd::builder(0.05).momentum(0.9).build(&copy)?;
        for _ in 0..3 {
            copy.clear_gradients();
            copy.loss(true).backward();
            optimizer.step(&mut copy)?;
        }
        assert_close(&copy.loss(false), &net.loss(false));
    }
    Ok(())
}

#[test]
fn tied_layers_stay_tied() -> Result<()> {
    let tokens = nn::embedding(store().root(), 5, 3, Default::default());
    let head = nn::Linear { ws: tokens.ws.shallow_clone(), bs: None };
    let original = (tokens, head);
    let (tokens, head) = original.to_device(CpuN::<1>)?;
    assert_eq!(tokens.ws.data_ptr(), head.ws.data_ptr());
    assert_ne!(tokens.ws.data_ptr(), original.0.ws.data_ptr());
    Ok(())
}

#[test]
fn tchs_own_layers_have_parameters_though_they_cannot_move() {
    #[derive(Parameters)]
    struct Plain {
        conv: tch::nn::Conv3D,
        norm: tch::nn::BatchNorm,
    }
    let store = store();
    let plain = Plain {
        conv: tch::nn::conv3d(store.root(), 1, 1, 1, tch::nn::no_bias()),
        norm: tch::nn::batch_norm3d(store.root(), 1, Default::default()),
    };
    let paths: Vec<_> = plain.named_parameters().into_iter().map(|(path, _)| path).collect();
    assert_eq!(paths, ["conv.weight", "norm.weight", "norm.bias"]);
}

#[test]
fn recurrent_states_move() -> Result<()> {
    let full = |value| tch::Tensor::full([2], value, tch::kind::FLOAT_CPU);
    let (lstm, gru) =
        (nn::LSTMState((full(1), full(2))), nn::GRUState(full(3))).to_dtype::<f64>()?;
    assert_eq!([lstm.h(), lstm.c(), gru.value()].map(|x| x.double_value(&[1])), [1.0, 2.0, 3.0]);
    assert_eq!(lstm.c().kind(), Kind::Double);
    Ok(())
}
