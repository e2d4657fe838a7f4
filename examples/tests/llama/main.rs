//! Llama gives transformers' results. It downloads SmolLM2-135M: `make test-models`.

mod finetune;
mod spread;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use serde::de::DeserializeOwned;
use typetorch::checkpoint::SaveOptions;
use typetorch::prelude::*;
use typetorch_examples::llama::{Config, Llama, Pretrained, Sampling};
use typetorch_tests::commands::{checkout, succeed};
use typetorch_tests::devices_but_mps;

const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// The result of a job of `reference.py`.
fn reference<T: DeserializeOwned>(job: &str, folder: &Path, arguments: &[&str]) -> Result<T> {
    let python = env::var_os("TYPETORCH_PYTHON").expect("`make test-models` sets up Python");
    let script = checkout().join("examples/tests/llama/reference.py");
    let printed = succeed(Command::new(python).arg(script).arg(job).arg(folder).args(arguments));
    Ok(serde_json::from_str(&printed)?)
}

/// The last position's logits, and twelve greedy tokens.
type Outcome = (Vec<f32>, Vec<u32>);

fn check<D: Device>(model: &Llama<D>, prompt: &[u32], (logits, tokens): &Outcome) -> Result<()> {
    let states = no_grad(|| model.forward(&model.batch(prompt, 1)?, &mut []))?;
    let found = model.next_logits(&states)?.to_vec();
    let distance = found.iter().zip(logits).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    assert!(found.len() == logits.len() && distance < 5e-4, "the logits are {distance} apart");
    assert_eq!(
        &model.generate(prompt, 12, Sampling::default())?.collect::<Result<Vec<_>>>()?,
        tokens
    );
    Ok(())
}

fn load<D: Device>(folder: &Path, device: D) -> Result<Llama<D>> {
    let config = Config::parse(&fs::read_to_string(folder.join("config.json"))?)?;
    Llama::load(&config, Checkpoint::open(folder)?, device)
}

#[test]
fn small_models_of_each_kind_agree_on_every_device() -> Result<()> {
    let (folder, prompt) = (tempfile::tempdir()?, Vec::from_iter((0..40).map(|i| 3 + i * 7 % 90)));
    let all: BTreeMap<String, Outcome> =
        reference("variants", folder.path(), &[&format!("{prompt:?}")])?;
    assert_eq!(all.len(), 5);
    for (name, expected) in all {
        for device in devices_but_mps() {
            println!("{name} on {device}");
            check(&load(&folder.path().join(&name), device)?, &prompt, &expected)?;
        }
    }
    Ok(())
}

#[test]
fn smollm2_agrees_also_after_transformers_has_read_our_shards() -> Result<()> {
    let (pretrained, folder) = (Pretrained::open(SMOL)?, tempfile::tempdir()?);
    let model: Llama<Cpu> = pretrained.load(Cpu)?;
    let prompt = pretrained.tokenizer.encode("The capital of France is")?;
    assert_eq!(model.parameter_count(), 134_515_008);

    let mut text = Vec::new();
    let tokens = model.generate(&prompt, 12, Sampling::default())?;
    pretrained.tokenizer.write(prompt.clone(), tokens, &mut text)?;
    assert_eq!(
        String::from_utf8(text)?,
        " Paris. Paris is the largest city in France and the capital"
    );

    let config = pretrained.source.file("config.json")?;
    let expected: Outcome = reference("run", config.parent().unwrap(), &[&format!("{prompt:?}")])?;
    check(&model, &prompt, &expected)?;

    // The second save gives the shards the names that are not transformers' own.
    fs::copy(config, folder.path().join("config.json"))?;
    for _ in 0..2 {
        model
            .save_with(&folder, &SaveOptions::new().dtype::<bf16>().max_shard_size(100_000_000))?;
    }
    check(&model, &prompt, &reference("run", folder.path(), &[&format!("{prompt:?}")])?)
}

#[test]
fn draws_follow_the_seed_and_a_tiny_top_p_is_greedy() {
    let config = r#"{"vocab_size": 50, "hidden_size": 16, "intermediate_size": 8,
        "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 21}"#;
    typetorch_tests::process::alone(|| {
        let model: Llama<Cpu> = Llama::new(&Config::parse(config).unwrap(), Cpu);
        let draw = |seed, temperature, top_p| {
            manual_seed(seed);
            let tokens = model.generate(&[1, 2], 20, Sampling { temperature, top_p }).unwrap();
            Vec::from_iter(tokens.map(Result::unwrap))
        };
        assert_eq!(draw(1, 1.0, 0.9), draw(1, 1.0, 0.9));
        assert_ne!(draw(1, 1.0, 0.9), draw(2, 1.0, 0.9));
        assert_eq!(draw(1, 5.0, 1e-9), draw(2, 0.0, 1.0));
        assert_eq!(draw(1, 1e-300, 1.0), draw(2, 0.0, 1.0));
        let refusal = |prompt: &[u32], count| {
            model.generate(prompt, count, Sampling::default()).err().unwrap().to_string()
        };
        assert!(
            refusal(&[1, 2], 21).contains("reads 21 tokens")
                && refusal(&[50], 1).contains("token 50")
        );
    });
}
