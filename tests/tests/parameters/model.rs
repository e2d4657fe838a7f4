//! A model with each kind of leaf.

use typetorch::prelude::*;

#[derive(ToDevice, Parameters)]
pub struct Block {
    pub weight: Parameter<S2<2, 2>, f32>,
    pub bias: Parameter<S1<2>, f32>,
    pub scale: Tensor<S1<2>, f32>,
    pub mode: Mode,
}

#[derive(ToDevice, Parameters)]
pub struct Net {
    pub embed: Parameter<S2<3, 2>, f32>,
    pub blocks: Vec<Block>,
    pub head: Parameter<S2<3, 2>, f32>,
}

impl Net {
    pub fn new(blocks: usize, device: AnyDevice) -> Self {
        let block = |_| Block {
            weight: Parameter::normal(1.0, device),
            bias: Parameter::uniform(1.0, device),
            scale: Tensor::ones(device),
            mode: Mode::Train,
        };
        let embed = Parameter::normal(1.0, device);
        Self { head: embed.tied(), embed, blocks: (0..blocks).map(block).collect() }
    }

    pub fn backward(&self) {
        let step =
            |x: tch::Tensor, block: &Block| x.matmul(block.weight.as_tch()) + block.bias.as_tch();
        let x = self.blocks.iter().fold(self.embed.as_tch().shallow_clone(), step);
        x.matmul(&self.head.as_tch().tr()).sum(None).backward();
    }
}

pub fn net(blocks: usize) -> Net {
    Net::new(blocks, Cpu.into())
}

/// The paths of the parameters that `wanted` accepts.
pub fn paths(model: &impl Parameters, wanted: impl Fn(&Parameter) -> bool) -> Vec<String> {
    let named = model.named_parameters().into_iter();
    named.filter(|(_, parameter)| wanted(parameter)).map(|(path, _)| path).collect()
}

pub fn raw(values: &[f32], trainable: bool) -> tch::Tensor {
    tch::Tensor::from_slice(values).set_requires_grad(trainable)
}

pub fn values(tensor: &tch::Tensor) -> Vec<f64> {
    tensor.detach().to_dense(None, false).flatten(0, -1).try_into().unwrap()
}
