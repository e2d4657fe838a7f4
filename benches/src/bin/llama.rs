//! The llama example's model, beside transformers. With the argument `gpu`, on a card.

use std::env;

use anyhow::Result;
use typetorch::prelude::*;
use typetorch_benches::llama::{describe, load, tokens};
use typetorch_benches::peer::{Peer, python};
use typetorch_benches::timing::{race, report, timed};
use typetorch_examples::llama::{Llama, Sampling};

const NEW_TOKENS: usize = 32;

fn generate<T: Float>(model: &Llama<AnyDevice, T>, dtype: &str, peer: &Peer) -> Result<()> {
    for length in [16, 1024] {
        let start = |count| model.generate(&tokens(length), count, Sampling::default());
        let mut prefill = || timed(|| start(1)?.next().transpose());
        let mut decode = || {
            let mut generation = start(1 + NEW_TOKENS)?;
            generation.next().transpose()?;
            Ok(timed(|| generation.collect::<Result<Vec<_>>>())? / NEW_TOKENS as f64)
        };
        let works: [(_, _, &mut dyn FnMut() -> _); 2] =
            [("prefill", 1.0, &mut prefill), ("decode", 2.0, &mut decode)];
        for (work, target, ours) in works {
            let [ours, theirs] =
                race(1, [ours, &mut || peer.ask(&format!("{dtype} {work} {length}"))])?;
            report(
                &format!("{dtype}, {work}, {length} tokens"),
                ours,
                ("transformers", theirs),
                Some(target),
            );
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let on_card = env::args().any(|argument| argument == "gpu");
    let device = if on_card { AnyDevice::Cuda(0) } else { AnyDevice::Cpu(0) };
    let peer = Peer::start(python(include_str!("../../peers/llama.py"))?.arg(device.to_string()))?;
    let folder: std::path::PathBuf = peer.receive()?;
    println!(
        "The time to a prompt's first token, and for each later one, with {}",
        describe(device)
    );
    generate(&load::<f32>(&folder, device)?, "f32", &peer)?;
    generate(&load::<bf16>(&folder, device)?, "bf16", &peer)
}
