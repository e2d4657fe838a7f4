//! GPT-2 loaded onto one card, moved to a second, and replicated over three.

use anyhow::Result;
use typetorch::prelude::*;
use typetorch_examples::gpt2::{Cache, Config, Gpt2, Pretrained};
use typetorch_tests::commands::{fresh, succeed};
use typetorch_tests::{cards, skip};

use crate::DISTILGPT2;

/// Calls `check` on the model at each stop. With fewer than three cards, some are used twice.
fn tour(
    load: impl FnOnce() -> Result<Gpt2<Cuda<0>>>,
    check: impl Fn(&Gpt2<AnyDevice>) -> Result<()>,
) -> Result<()> {
    let three: Vec<_> = cards().into_iter().cycle().take(3).collect();
    let loaded = load()?.erase_device();
    check(&loaded)?;
    let moved = loaded.into_device(three[1])?;
    check(&moved)?;
    for (replica, &card) in moved.replicate(&three)?.iter().zip(&three) {
        assert_eq!(replica.device()?, Some(card));
        check(replica)?;
    }
    Ok(())
}

#[test]
fn distilgpt2_gives_pytorchs_text_on_each() -> Result<()> {
    if cards().is_empty() {
        skip("distilgpt2 on CUDA: no GPU is present");
        return Ok(());
    }
    let checkpoint = Pretrained::open(DISTILGPT2.repository)?;
    tour(|| checkpoint.load(Cuda::<0>), |model| DISTILGPT2.check(&checkpoint, model))
}

/// For a machine that can download no checkpoint.
#[test]
fn seeded_weights_give_pytorchs_tokens_on_each() -> Result<()> {
    if cards().is_empty() {
        skip("a seeded GPT-2 on CUDA: no GPU is present");
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    let python = std::env::var_os("TYPETORCH_PYTHON").expect("`make test` sets up Python");
    let printed = succeed(fresh(python).args(["-c", include_str!("reference.py")]).arg(&path));
    let (tokens, logits): (Vec<u32>, Vec<f32>) = serde_json::from_str(&printed)?;

    let config = Config { n_layer: 2, n_positions: 32, vocab_size: 500, ..Config::default() };
    let load = || {
        let mut model = Gpt2::zeros(&config, Cuda::<0>)?;
        model.load(&path)?;
        Ok(model)
    };
    tour(load, |model| {
        let prompt = [1, 2, 3, 4, 5];
        let found = model.forward(&model.batch(&prompt)?, &mut Cache::default()).to_vec();
        assert!(found.iter().zip(&logits).all(|(a, b)| (a - b).abs() < 1e-3), "{found:?}");
        assert_eq!(Vec::from_iter(model.greedy(&prompt, 12)?), tokens);
        Ok(())
    })
}
