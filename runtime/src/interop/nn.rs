//! All of `tch::nn`, with convolutions, norms and embeddings that can be moved.
//!
//! Write `use typetorch::interop::nn` for `use tch::nn`, and change nothing else:
//!
//! ```
//! use typetorch::interop::nn;
//! use typetorch::prelude::*;
//!
//! #[derive(ToDevice, Replicate, Parameters)]
//! struct Net {
//!     conv: nn::Conv2D,
//!     head: nn::Linear,
//! }
//!
//! let store = nn::VarStore::new(tch::Device::Cpu);
//! let net = Net {
//!     conv: nn::conv2d(store.root() / "conv", 3, 8, 3, Default::default()),
//!     head: nn::linear(store.root() / "head", 8, 2, Default::default()),
//! };
//! assert_eq!(net.to_dtype::<bf16>()?.conv.ws.kind(), tch::Kind::BFloat16);
//! # Ok::<(), typetorch::Error>(())
//! ```

use std::borrow::Borrow;

pub use tch::nn::*;

use super::Movable;
pub use super::optimizer::{Optimizer, OptimizerConfig};

/// `config` with initialisers that draw no random number.
macro_rules! constant {
    ($type:ident, $config:ident $(, $bias:ident)?) => {
        $type { ws_init: Init::Const(0.0), $($bias: Init::Const(0.0),)? ..$config }
    };
}

macro_rules! aliases {
    ($($layer:ident$(<$axes:ident>)?)*) => {$(
        #[doc = concat!("[`tch::nn::", stringify!($layer), "`], able to move.")]
        pub type $layer$(<$axes>)? = Movable<tch::nn::$layer$(<$axes>)?>;
    )*};
}

aliases! {
    Conv<N> Conv1D Conv2D Conv3D ConvTransposeND<N> ConvTranspose1D ConvTranspose2D ConvTranspose3D
    BatchNorm Embedding GroupNorm LayerNorm
}

/// Each function's own arguments, then those that make the smallest layer of that configuration.
macro_rules! constructors {
    ($(
        $($name:ident -> $layer:ident),+: ($($argument:ident: $type:ty),*; $config:ident: $settings:ident)
        blank $blank:tt $(, $bias:ident)?;
    )*) => {$(
        constructors!(@each [$($name $layer)+] ($($argument: $type),*) $config $settings $blank [$($bias)?]);
    )*};
    (@each [$($name:ident $layer:ident)+] $arguments:tt $config:ident $settings:ident $blank:tt $bias:tt) => {
        $(constructors!(@one $name $layer $arguments $config $settings $blank $bias);)+
    };
    (@one $name:ident $layer:ident ($($argument:ident: $type:ty),*) $config:ident $settings:ident
        ($($blank:expr),*) [$($bias:ident)?]) => {
        #[doc = concat!("[`tch::nn::", stringify!($name), "`], for a layer that can move.")]
        pub fn $name<'a>(path: impl Borrow<Path<'a>>, $($argument: $type,)* $config: $settings) -> $layer {
            let layer = tch::nn::$name(path, $($argument,)* $config);
            let $config = constant!($settings, $config $(, $bias)?);
            Movable::new(layer, move |path| tch::nn::$name(path, $($blank,)* $config))
        }
    };
}

constructors! {
    conv1d -> Conv1D, conv2d -> Conv2D, conv3d -> Conv3D:
        (inputs: i64, outputs: i64, kernel: i64; config: ConvConfig) blank (0, 0, 1), bs_init;
    conv_transpose1d -> ConvTranspose1D, conv_transpose2d -> ConvTranspose2D,
    conv_transpose3d -> ConvTranspose3D:
        (inputs: i64, outputs: i64, kernel: i64; config: ConvTransposeConfig) blank (0, 0, 1), bs_init;
    batch_norm1d -> BatchNorm, batch_norm2d -> BatchNorm, batch_norm3d -> BatchNorm:
        (channels: i64; config: BatchNormConfig) blank (0), bs_init;
    embedding -> Embedding: (rows: i64, width: i64; config: EmbeddingConfig) blank (0, 0);
    group_norm -> GroupNorm: (groups: i64, channels: i64; config: GroupNormConfig) blank (0, 0), bs_init;
    layer_norm -> LayerNorm: (shape: Vec<i64>; config: LayerNormConfig) blank (vec![0]), bs_init;
}

/// [`tch::nn::conv`], for a layer that can move.
pub fn conv<'a, N: AsRef<[i64]> + Copy + Send + Sync + 'static>(
    path: impl Borrow<Path<'a>>,
    inputs: i64,
    outputs: i64,
    kernel: N,
    config: ConvConfigND<N>,
) -> Conv<N> {
    let layer = tch::nn::conv(path, inputs, outputs, kernel, config);
    let config = constant!(ConvConfigND, config, bs_init);
    Movable::new(layer, move |path| tch::nn::conv(path, 0, 0, kernel, config))
}
