//! Trains a digit classifier on one device, on several, or in several processes.
//!
//! ```sh
//! cargo run --release --example data_parallel -- --devices cpu:0,cpu:1
//! cargo build --release --example data_parallel
//! torchrun --nproc-per-node 2 --no-python cargo run --release --example data_parallel
//! ```

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use indicatif::{ProgressBar, ProgressStyle};
use typetorch::nn::Linear;
use typetorch::optim::{AdamW, Optimizer};
use typetorch::prelude::*;

const BATCH_ROWS: usize = 64;

/// Trains a classifier on the UCI optical digits.
#[derive(Parser)]
struct Arguments {
    /// This process's devices, such as `cuda:0,cuda:1`. The default is the best one there is.
    #[arg(long, value_delimiter = ',')]
    devices: Vec<AnyDevice>,
    /// How many times to go through the data.
    #[arg(long, default_value_t = 30)]
    epochs: usize,
    /// Where to save the trained model.
    #[arg(long)]
    save: Option<PathBuf>,
}

#[derive(ToDevice, Parameters)]
struct Classifier<D: Device> {
    hidden: Linear<64, 128, D>,
    output: Linear<128, 10, D>,
}

impl<D: Device> Classifier<D> {
    fn forward(
        &self,
        images: &Tensor<shape![Batch, 64], f32, D>,
    ) -> Tensor<shape![Batch, 10], f32, D> {
        self.output.forward(&self.hidden.forward(images).relu())
    }
}

#[derive(ToDevice)]
struct Digits<D: Device> {
    images: Tensor<shape![Batch, 64], f32, D>,
    labels: Tensor<shape![Batch], i64, D>,
}

/// Each row is 64 pixels from 0 to 16, and then the digit.
fn digits(rows: &[Vec<u8>]) -> Result<Digits<Cpu>> {
    let pixels: Vec<_> =
        rows.iter().flat_map(|row| &row[..64]).map(|&pixel| f32::from(pixel) / 16.0).collect();
    let labels: Vec<_> = rows.iter().map(|row| i64::from(row[64])).collect();
    Ok(Digits {
        images: Tensor::from_slice_sized([rows.len(), 64], &pixels, Cpu)?,
        labels: Tensor::from_slice_sized([rows.len()], &labels, Cpu)?,
    })
}

fn main() -> Result<()> {
    train(Arguments::parse()).map(drop)
}

/// Returns the share of the held-out images that the trained model gets right.
fn train(Arguments { mut devices, epochs, save }: Arguments) -> Result<f64> {
    let world = World::join()?;
    if devices.is_empty() {
        devices.push(select_device());
    }

    // Every fifth image is held out.
    let (mut training, mut held_out) = (Vec::new(), Vec::new());
    for (index, line) in include_str!("../data/digits.csv").lines().enumerate() {
        let row = line.split(',').map(str::parse).collect::<Result<Vec<u8>, _>>()?;
        if index % 5 == 0 { &mut held_out } else { &mut training }.push(row);
    }

    manual_seed(1);
    let model = Classifier { hidden: Linear::new(Cpu), output: Linear::new(Cpu) };
    let mut parallel = DataParallel::new(model, &devices)?;
    let mut optimizer = AdamW::new(parallel.model(), 1e-2)?;

    let steps = epochs * training.len().div_ceil(BATCH_ROWS);
    let bar =
        if world.rank() == 0 { ProgressBar::new(steps as u64) } else { ProgressBar::hidden() };
    bar.set_style(ProgressStyle::with_template("{wide_bar} {pos}/{len} {msg}")?);
    for (step, rows) in training.chunks(BATCH_ROWS).cycle().take(steps).enumerate() {
        optimizer.set_learning_rate(1e-2 * (1.0 - step as f64 / steps as f64));
        let batch = digits(&rows[world.share(rows.len())])?;
        let loss = parallel.step(&mut optimizer, &batch, |_, model, batch| {
            Ok(Loss::mean(
                model.forward(&batch.images).cross_entropy(&batch.labels),
                batch.labels.numel(),
            ))
        })?;
        bar.set_message(format!("loss {loss:.4}"));
        bar.inc(1);
    }
    bar.finish();

    let test = world.shard(&digits(&held_out)?)?;
    let logits = parallel.infer(&test.images, |_, model, images| Ok(model.forward(&images)))?;
    let guesses = logits.argmax_dim(Last).to_vec();
    let right =
        guesses.iter().zip(test.labels.to_vec()).filter(|&(&guess, label)| guess == label).count();
    let [right, all] = world.sum([right as f64, guesses.len() as f64])?;
    if world.rank() == 0 {
        println!("held-out accuracy: {:.1}% ({right} of {all})", 100.0 * right / all);
    }
    if let Some(path) = save {
        world.save(parallel.model(), path)?;
    }
    Ok(right / all)
}

#[test]
fn it_reaches_95_percent_on_one_device_and_on_two() {
    for devices in ["cpu", "cpu:0,cpu:1"] {
        let accuracy =
            train(Arguments::parse_from(["data_parallel", "--devices", devices])).unwrap();
        assert!(accuracy >= 0.95, "{accuracy} on {devices}");
    }
}
