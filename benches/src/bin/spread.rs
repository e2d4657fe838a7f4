//! The llama example's decoding under plans, beside accelerate and beside one device.
//!
//! With the argument `gpu`, the layers of a model with random weights rest on the host and run on a card.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use typetorch::prelude::*;
use typetorch_benches::llama::{load, tokens};
use typetorch_benches::peer::{Peer, peak_mib, python};
use typetorch_benches::timing::{Millis, race, report, timed};
use typetorch_examples::llama::{Config, Llama, Sampling};

const CPU: AnyDevice = AnyDevice::Cpu(0);
const CARD: AnyDevice = AnyDevice::Cuda(0);
const NEW_TOKENS: usize = 16;

fn planned<T: Float>(folder: &Path, budgets: &Budgets) -> Result<Llama<AnyDevice, T>> {
    let mut model = outline(|| load(folder, CPU))?;
    model.spread_to_generate(budgets, 16, NEW_TOKENS).map(|_| model)
}

fn layers_at(place: Place, device: AnyDevice) -> Budgets {
    Budgets::free().on(device, 1 << 32).pin("model.layers", place)
}

/// The milliseconds for each token after the first.
fn decode<T: Float>(model: &Llama<AnyDevice, T>) -> Result<f64> {
    let mut generation = model.generate(&tokens(16), 1 + NEW_TOKENS, Sampling::default())?;
    generation.next().transpose()?;
    Ok(timed(|| generation.collect::<Result<Vec<_>>>())? / NEW_TOKENS as f64)
}

/// `None` if it is not installed.
fn accelerate(arguments: [&str; 3], folder: &Path) -> Result<Option<Peer>> {
    let peer =
        Peer::start(python(include_str!("../../peers/offload.py"))?.args(arguments).arg(folder))?;
    let is_there: bool = peer.receive()?;
    (!is_there).then(|| println!("  skipped accelerate: this Python cannot run it"));
    Ok(is_there.then_some(peer))
}

fn on_the_host<T: Float>(folder: &Path, dtype: &str) -> Result<()> {
    if let Some(peer) = accelerate(["cpu", "disk", dtype], folder)? {
        let model = planned::<T>(folder, &layers_at(Place::File, CPU))?;
        let [ours, theirs] = race(1, [&mut || decode(&model), &mut || peer.ask("decode")])?;
        report(&format!("{dtype}, layers in the file"), ours, ("accelerate", theirs), Some(5.0));
        let mut alone = Command::new(env::current_exe()?);
        let ours: f64 = Peer::start(alone.args(["peak", dtype]).arg(folder))?.receive()?;
        println!("    peak {ours:.0} MiB against {:.0} MiB", peak_mib(peer.id())?);
    }
    let whole = load::<T>(folder, CPU)?;
    let half = whole.bytes_per_device()?[&CPU] as u64 * 6 / 10;
    let split = planned::<T>(folder, &Budgets::free().on(CPU, half).on(CpuN::<1>, half))?;
    let [split, whole] = race(5, [&mut || decode(&split), &mut || decode(&whole)])?;
    report(&format!("{dtype}, split over two devices"), split, ("one device", whole), Some(0.95));
    Ok(())
}

fn on_a_card() -> Result<()> {
    let config = r#"{"model_type": "llama", "vocab_size": 49152, "hidden_size": 2048,
        "intermediate_size": 8192, "num_hidden_layers": 8, "num_attention_heads": 32,
        "num_key_value_heads": 8, "tie_word_embeddings": true}"#;
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("config.json"), config)?;
    Llama::<_, bf16>::new(&Config::parse(config)?, CARD)
        .save(folder.path().join("model.safetensors"))?;
    let model = planned::<bf16>(folder.path(), &layers_at(Place::Host, CARD))?;

    let bytes = [model.bytes_per_device()?[&CPU] as i64];
    let pinned =
        tch::Tensor::zeros(bytes, (tch::Kind::Uint8, CPU.into())).internal_pin_memory(CARD.into());
    let mut on_card = pinned.to_device(CARD.into());
    let [ours, limit] =
        race(2, [&mut || decode(&model), &mut || timed(|| on_card.f_copy_(&pinned))])?;
    report("bf16, layers on the host", ours, ("one pinned copy of them", limit), None);
    if let Some(peer) = accelerate(["cuda:0", "cpu", "bf16"], folder.path())? {
        let [ours, theirs] = race(1, [&mut || decode(&model), &mut || peer.ask("decode")])?;
        report("bf16, layers on the host", ours, ("accelerate", theirs), None);
    }
    Ok(())
}

fn seventy_billion() -> Result<()> {
    let config = r#"{"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}"#;
    let (config, before) = (Config::parse(config)?, peak_mib("self")?);
    let time = timed(|| {
        let model = outline(|| Llama::<_, bf16>::new(&config, CPU));
        let plan = Plan::for_inference(&model, &"cuda:0=20GiB,cuda:1=20GiB,cpu=64GiB".parse()?)?;
        anyhow::Ok((model.summary().to_string(), plan.to_string()))
    })?;
    let memory = peak_mib("self")? - before;
    println!(
        "Outlining, summarising and planning 70 billion parameters: {}, {memory:.0} MiB",
        Millis(time)
    );
    Ok(())
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    if let [_, dtype, folder] = &arguments[..] {
        let budgets = layers_at(Place::File, CPU);
        match &**dtype {
            "f32" => decode(&planned::<f32>(folder.as_ref(), &budgets)?),
            _ => decode(&planned::<bf16>(folder.as_ref(), &budgets)?),
        }?;
        println!("{}", peak_mib("self")?);
        return Ok(());
    }
    seventy_billion()?;
    println!("Decoding a token");
    if arguments == ["gpu"] {
        return on_a_card();
    }
    let folder: PathBuf =
        Peer::start(python(include_str!("../../peers/llama.py"))?.arg("cpu"))?.receive()?;
    on_the_host::<bf16>(&folder, "bf16")?;
    on_the_host::<f32>(&folder, "f32")
}
