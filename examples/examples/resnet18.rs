//! Classifies an image with ResNet-18.
//!
//! ```sh
//! cargo run --release --example resnet18 -- photo.jpg
//! ```

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use typetorch::prelude::*;
use typetorch_examples::resnet::{Class, Pretrained};

/// Prints the likeliest classes of an image, each with its probability and its number.
#[derive(Parser)]
struct Arguments {
    /// A PNG or JPEG file
    image: PathBuf,

    /// How many classes to print
    #[arg(long, default_value_t = 5)]
    top: usize,

    /// A ResNet-18 checkpoint of timm's: a repository on huggingface.co, or a folder
    #[arg(long, value_name = "REPO_OR_FOLDER", default_value = "timm/resnet18.a1_in1k")]
    model: String,

    /// cpu, cpu:N, cuda:N or mps [default: a GPU if there is one]
    #[arg(long)]
    device: Option<AnyDevice>,
}

fn main() -> Result<()> {
    let Arguments { image, top, model, device } = Arguments::parse();
    let device = device.unwrap_or_else(select_device);
    let checkpoint = Pretrained::open(&model)?;
    let image = checkpoint.image(&image)?.into_device(device)?;
    let resnet = checkpoint.load(device)?;

    let logits = no_grad(|| resnet.forward(&image)).select(Batch, 0);
    let (probabilities, classes) = logits.softmax(Class).topk(Class, top.min(logits.size(Class)));
    let names = checkpoint.class_names().unwrap_or_else(|error| {
        eprintln!("the classes' names are not available: {error:#}");
        Vec::new()
    });
    for (probability, class) in probabilities.to_vec().into_iter().zip(classes.to_vec()) {
        let name =
            names.get(class as usize).map_or("", String::as_str).replace(char::is_control, " ");
        writeln!(stdout(), "{:5.1}%  {class:>3}  {name}", probability * 100.0)?;
    }
    Ok(())
}
