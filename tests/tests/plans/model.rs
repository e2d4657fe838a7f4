//! A model with a tie across stages, buffers, adapters, a cache and tensors between its stages.

use std::path::PathBuf;

use tempfile::TempDir;
use typetorch::nn::{BatchNorm2dOf, EmbeddingOf, LinearOf, LoraLinearOf};
use typetorch::optim::AdamW;
use typetorch::{Result, prelude::*};

pub const CPU: AnyDevice = AnyDevice::Cpu(0);
pub const WIDTH: usize = 128;

/// The bytes of a block's large weight, and of the table.
pub const BLOCK: u64 = (4 * WIDTH * WIDTH) as u64;

pub type Rows<D> = Tensor<(Batch, Dyn), f32, D>;

#[derive(ToDevice, Parameters)]
pub struct Block<D: Device> {
    pub linear: LoraLinearOf<Dyn, Dyn, D>,
    norm: BatchNorm2dOf<Dyn, D>,
    device: D,
}

#[derive(ToDevice, Replicate, Parameters)]
pub struct Net<D: Device = AnyDevice> {
    table: Stage<EmbeddingOf<Dyn, Dyn, D>>,
    pub blocks: Vec<Stage<Block<D>>>,
    head: Stage<LinearOf<Dyn, Dyn, D>>,
    gain: Parameter<(Dyn,), f32, D>,
}

impl<D: Device> Block<D> {
    pub fn forward(&self, x: &Rows<D>, cache: Option<&mut Option<Rows<D>>>) -> Rows<D> {
        let images = self.linear.forward(x).tanh().reshape(to![Batch, Dyn, 1, 1]);
        let y = self.norm.forward(&images).reshape(to![Batch, Dyn]);
        let y = y + Tensor::<(), f32, D>::ones(self.device);
        let Some(cache) = cache else { return y };
        cache.insert(cache.as_ref().map_or_else(|| y.clone(), |earlier| earlier + &y)).clone()
    }
}

impl Net {
    pub fn new(blocks: usize) -> Self {
        let table = EmbeddingOf::new_sized(WIDTH, WIDTH, CPU);
        let head = Stage::new(LinearOf { weight: table.weight.tied(), bias: None });
        let block = |_| {
            let linear = LinearOf::new_sized(WIDTH, WIDTH, CPU).into();
            Stage::new(Block { linear, norm: BatchNorm2dOf::new_sized(WIDTH, CPU), device: CPU })
        };
        let gain = Parameter::new(Tensor::<(Dyn,), f32>::rand_sized([WIDTH], CPU) * 0.2);
        Self { table: table.into(), blocks: (0..blocks).map(block).collect(), head, gain }
    }

    pub fn forward(&self, caches: &mut [Option<Rows<AnyDevice>>]) -> Result<Rows<AnyDevice>> {
        let tokens = Tensor::<(Batch,), i64, _>::arange_over(3..7, self.gain.device());
        let mut x = self.table.run(&tokens, |table, tokens| table.forward(tokens))?;
        let mut caches = caches.iter_mut();
        for block in &self.blocks {
            let y = block.run((&x, caches.next()), |block, (x, cache)| block.forward(x, cache))?;
            x += y * &*self.gain;
        }
        self.head.run(&x, |head, x| head.forward(x) / WIDTH as f64)
    }

    /// The result of a second pass that reads the caches of a first.
    pub fn infer(&self) -> Result<Vec<f32>> {
        let mut caches = Vec::from_iter(self.blocks.iter().map(|_| None));
        no_grad(|| self.forward(&mut caches).and_then(|_| self.forward(&mut caches)))
            .map(|result| result.to_vec())
    }

    /// Freezes all but the gain, and adds adapters that are the same every time.
    pub fn add_adapters(&mut self) -> Result<()> {
        self.freeze("")?;
        self.unfreeze("gain")?;
        self.visit_modules(|_, x: &mut LoraLinearOf<Dyn, Dyn, AnyDevice>| {
            x.add_adapter(2, 4.0, 0.0)
        })?;
        self.part_mut("**.lora_*")?.map_parameters(|_, x| {
            let values =
                Tensor::<(Dyn,), f32, _>::arange_over(0..x.numel() as i64, x.device()).sin();
            Tensor::from_tch_on(values.as_tch().view_as(x.as_tch()) * 0.1, x.device()).unwrap()
        })
    }

    /// The loss of each step.
    pub fn train_for(&mut self, steps: usize) -> Result<Vec<f32>> {
        let mut optimizer = AdamW::builder(1e-3).eps(1e-4).build(self)?;
        self.train();
        let step = |_| {
            self.clear_gradients();
            let loss = self.forward(&mut [])?.square().mean();
            loss.backward();
            self.clip_gradient_norm(1.0)?;
            optimizer.step(self).map(|()| loss.item())
        };
        (0..steps).map(step).collect()
    }
}

/// A model's checkpoint, which is removed when this is dropped.
pub struct Saved {
    pub path: PathBuf,
    blocks: usize,
    _folder: TempDir,
}

impl Saved {
    pub fn new(blocks: usize) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.safetensors");
        Net::new(blocks).save(&path).unwrap();
        Self { path, blocks, _folder: folder }
    }

    pub fn whole(&self) -> Net {
        Checkpoint::open(&self.path).unwrap().build(|| Net::new(self.blocks)).unwrap()
    }

    pub fn resting(&self) -> Net {
        outline(|| self.whole())
    }
}

/// `budgets` with the room that this model's activations take.
pub fn with_room(budgets: Budgets) -> Budgets {
    budgets.reserve(BLOCK).reserve_per_stage(8 << 10)
}

pub fn spread(model: &mut Net, budgets: Budgets) -> Plan {
    let plan = Plan::for_inference(model, &with_room(budgets)).unwrap();
    plan.apply(model).unwrap();
    plan
}

/// Every parameter and buffer, one after the other.
pub fn values(model: &impl ToDevice) -> Vec<f32> {
    let all = model.to_device(Cpu).unwrap();
    let mut values = Vec::new();
    all.map_tensors(|_, x| {
        values.extend(x.cast::<f32>().to_vec());
        x.clone()
    })
    .unwrap();
    values
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32]) {
    let distance = found.iter().zip(expected).map(|(a, b)| (a - b).abs() / (1.0 + b.abs()));
    let worst = distance.max_by(f32::total_cmp).unwrap_or(0.0);
    assert!(found.len() == expected.len() && worst < 2e-4, "they are {worst} apart");
}
