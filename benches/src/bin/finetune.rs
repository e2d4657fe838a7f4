//! The llama example's LoRA step, beside transformers with peft. With the argument `gpu`, on a card.

use std::process::Command;
use std::{env, path::Path};

use anyhow::Result;
use typetorch::nn::{BatchNorm2d, Linear};
use typetorch::prelude::*;
use typetorch_benches::llama::{describe, load, tokens};
use typetorch_benches::peer::{Peer, peak_mib, python};
use typetorch_benches::timing::{race, report, timed};
use typetorch_examples::llama::{Finetune, Hardware, Precision, Recipe};

fn start(
    folder: &Path,
    device: AnyDevice,
    dtype: Precision,
    length: usize,
    recompute: bool,
) -> Result<Finetune> {
    let model = match dtype {
        Precision::Bf16 => load::<bf16>(folder, device)?.erase_dtypes(),
        _ => load::<f32>(folder, device)?.erase_dtypes(),
    };
    let recipe = Recipe { dtype, lora: Some(8), batch: 1, length, seed: 0, lr: None, dropout: 0.0 };
    Finetune::new(model, tokens(length), &recipe, 100, Hardware::Replicas(&[device]), recompute)
}

fn peer(device: AnyDevice) -> Result<(Peer, std::path::PathBuf)> {
    let peer = Peer::start(python(include_str!("../../peers/llama.py"))?.arg(device.to_string()))?;
    peer.receive().map(|folder| (peer, folder))
}

fn precision(dtype: &str) -> Precision {
    if dtype == "bf16" { Precision::Bf16 } else { Precision::F32 }
}

fn multiplies_bf16() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    true
}

fn compare_steps(
    peer: &Peer,
    folder: &Path,
    device: AnyDevice,
    dtype: &str,
    (work, length, target): (&str, usize, f64),
) -> Result<()> {
    let mut run = start(folder, device, precision(dtype), length, work == "recomputed")?;
    let (request, runs) = (format!("{dtype} {work} {length}"), if length < 100 { 3 } else { 1 });
    let [ours, theirs] = race(runs, [&mut || timed(|| run.step()), &mut || peer.ask(&request)])?;
    report(&format!("{dtype}, {work}, {length} tokens"), ours, ("peft", theirs), Some(target));
    Ok(())
}

/// Each side takes two recomputed steps in a new process.
fn compare_peaks(dtype: &str) -> Result<()> {
    let (peer, folder) = peer(Cpu.into())?;
    (0..2).try_for_each(|_| peer.ask::<f64>(&format!("{dtype} recomputed 1024")).map(drop))?;
    let theirs = peak_mib(peer.id())?;
    let ours: f64 =
        Peer::start(Command::new(env::current_exe()?).args(["peak", dtype]).arg(folder))?
            .receive()?;
    let share = ours / theirs;
    println!(
        "  {dtype}, recomputed, 1024 tokens: peak {ours:.0} MiB against {theirs:.0} MiB, {share:.2} of peft's  target 0.60"
    );
    Ok(())
}

/// A step on two replicas of a small layer, beside frozen weights that it does not use.
fn compare_frozen_sizes(device: AnyDevice) -> Result<()> {
    let runner = |elements| {
        let mut frozen = Parameter::new(Tensor::<(Dyn,), f32, _>::zeros_sized([elements], Cpu));
        frozen.freeze("")?;
        DataParallel::new((Linear::<64, 64, Cpu>::new(Cpu), frozen), [device, device])
    };
    let x = Tensor::<S2<8, 64>, f32, _>::randn(Cpu);
    let [mut large, mut small] = [runner(1 << 28)?, runner(1)?].map(|mut parallel| {
        let x = &x;
        move || {
            timed(|| parallel.backward(x, |_, model, x| Ok(Loss::sum(model.0.forward(&x).sum()))))
        }
    });
    let [large, small] = race(200, [&mut large, &mut small])?;
    report("replicas beside 1 GiB frozen", large, ("beside none", small), None);
    Ok(())
}

/// What merging buffers adds to a step, with as many batch norms as ResNet-50 has.
fn compare_buffers(device: AnyDevice) -> Result<()> {
    let new = || Vec::from_iter((0..53).map(|_| BatchNorm2d::<256>::new(device)));
    let (mut model, mut parallel) = (new(), DataParallel::new(new(), [device])?);
    let x = Tensor::<S4<8, 256, 4, 4>, f32, _>::randn(device);
    let mut on_a_replica = || {
        timed(|| {
            parallel.backward(&x, |_, norms, x| {
                Ok(Loss::sum(norms.iter().fold(x, |x, norm| norm.forward(&x)).sum()))
            })
        })
    };
    let mut plain = || {
        timed(|| {
            model.clear_gradients();
            let loss = model.iter().fold(x.detach(), |x, norm| norm.forward(&x)).sum();
            loss.try_backward().map(|()| loss.item())
        })
    };
    let [ours, plain] = race(20, [&mut on_a_replica, &mut plain])?;
    report("one replica of 53 batch norms", ours, ("with no replica", plain), None);
    Ok(())
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(env::args().skip(1));
    if let [_, dtype, folder] = &arguments[..] {
        let mut run = start(folder.as_ref(), Cpu.into(), precision(dtype), 1024, true)?;
        (0..2).try_for_each(|_| run.step().map(drop))?;
        println!("{}", peak_mib("self")?);
        return Ok(());
    }
    let device = if arguments == ["gpu"] { AnyDevice::Cuda(0) } else { AnyDevice::Cpu(0) };
    println!("A LoRA step of rank 8 on one row, with {}", describe(device));
    for dtype in ["f32", "bf16"] {
        if dtype == "bf16" && device.is_cpu() && !multiplies_bf16() {
            println!(
                "  bf16, kept, 1024 tokens: left out, since a step of peft takes minutes on this processor"
            );
            let (peer, folder) = peer(device)?;
            compare_steps(&peer, &folder, device, dtype, ("kept", 64, 1.5))?;
            continue;
        }
        let (peer, folder) = peer(device)?;
        for work in [("kept", 64, 1.5), ("kept", 1024, 1.0), ("recomputed", 1024, 1.0)] {
            compare_steps(&peer, &folder, device, dtype, work)?;
        }
        drop(peer);
        if device.is_cpu() {
            compare_peaks(dtype)?;
        }
    }
    compare_frozen_sizes(device)?;
    compare_buffers(device)
}
