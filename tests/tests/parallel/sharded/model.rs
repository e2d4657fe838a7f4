//! A model of stages, with a tie across two, a weight outside them, and sizes that nothing divides.

use typetorch::nn::{Linear, LinearOf};
use typetorch::optim::AdamW;
use typetorch::prelude::*;
use typetorch::{Failure, Replica};

use crate::model::wave;

pub const BLOCKS: usize = 4;

pub type Rows<D, T = f64> = Tensor<shape![Batch, 5], T, D>;

#[derive(ToDevice, Parameters)]
pub struct Block<D: Device, T: Float> {
    up: LinearOf<Const<5>, Dyn, D, T>,
    down: LinearOf<Dyn, Const<5>, D, T>,
}

#[derive(ToDevice, Parameters)]
pub struct Net<D: Device, T: Float = f64> {
    first: Stage<Linear<5, 5, D, T>>,
    /// Its stage returns a view of it.
    offsets: Stage<Parameter<S2<3, 5>, T, D>>,
    blocks: Vec<Stage<Block<D, T>>>,
    /// Its weight is tied to the first's.
    last: Stage<Linear<5, 5, D, T>>,
    pub gain: Parameter<S1<5>, T, D>,
}

/// A net with the constructors' values.
pub fn drawn() -> Net<Cpu> {
    let block = |index| {
        let width = 3 + 2 * index;
        Stage::new(Block {
            up: LinearOf::new_sized(5, width, Cpu),
            down: LinearOf::new_sized(width, 5, Cpu),
        })
    };
    let (first, mut last) = (Linear::new(Cpu), Linear::new(Cpu));
    last.weight = Parameter::tied(&first.weight);
    Net {
        first: first.into(),
        offsets: Parameter::normal(1.0, Cpu).into(),
        blocks: (0..BLOCKS).map(block).collect(),
        last: last.into(),
        gain: Parameter::normal(1.0, Cpu),
    }
}

pub fn net(seed: usize) -> Net<Cpu> {
    let (mut net, mut seeds) = (drawn(), seed * 100..);
    let fill = |_: &str, old: &Tensor| {
        let values = wave(seeds.next().unwrap(), old.numel());
        Tensor::<AnyShape, f64, Cpu>::from_slice_sized(old.shape(), &values, Cpu).unwrap().erase()
    };
    net.map_parameters(fill).unwrap();
    net
}

pub fn rows(seed: usize, count: usize) -> Rows<Cpu> {
    Rows::from_slice_sized([count, 5], &wave(seed, count * 5), Cpu).unwrap()
}

pub const IN_ORDER: [usize; BLOCKS] = [0, 1, 2, 3];

impl<D: Device, T: Float> Net<D, T> {
    /// Runs the blocks of these numbers. One that is past the last is a failure.
    pub fn forward(&self, x: &Rows<D, T>, route: &[usize]) -> Result<Rows<D, T>, Failure> {
        let offset = self.offsets.run((), |offsets, ()| offsets.select(At::<0>, 1))?;
        let mut x = self.first.run(x, |first, x| first.forward(x))? + offset;
        for &block in route {
            let block = self.blocks.get(block).ok_or("on purpose")?;
            x = block.run(&x, |Block { up, down }, x| {
                (x + down.forward(&up.forward(x).tanh())).tanh()
            })?;
        }
        Ok(self.last.run(&x, |last, x| last.forward(x))? * &self.gain)
    }

    pub fn loss(&self, x: &Rows<D, T>, route: &[usize]) -> Result<Tensor<(), T, D>, Failure> {
        Ok((self.forward(x, route)? - x).square().mean())
    }
}

pub fn loss<'id>(
    _: Replica<'id>,
    net: &Net<Replica<'id>>,
    x: Rows<Replica<'id>>,
) -> Result<Loss, Failure> {
    Ok(Loss::mean(net.loss(&x, &IN_ORDER)?, x.size(Batch)))
}

/// Each stage is gathered by itself, and each tensor travels alone.
pub fn stage_by_stage() -> ParallelOptions {
    ParallelOptions::new().shard_stages().bucket_size(0)
}

/// The rows of each step. Some leave a rank with none.
pub const SIZES: [usize; 6] = [13, 1, 8, 3, 5, 13];

/// A net and its optimizer after this many of those steps on one device.
pub fn trained_alone(steps: usize) -> (Net<Cpu>, AdamW) {
    let mut net = net(0);
    let mut optimizer = AdamW::new(&net, 0.05).unwrap();
    for (step, &count) in SIZES.iter().enumerate().take(steps) {
        net.clear_gradients();
        net.loss(&rows(step, count), &IN_ORDER).unwrap().backward();
        optimizer.step(&mut net).unwrap();
    }
    (net, optimizer)
}
