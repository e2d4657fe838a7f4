//! A model of three times a device's memory generates the same text, and trains to the same losses.

use std::fs;

use anyhow::Result;
use typetorch::prelude::*;
use typetorch_examples::llama::{Config, Finetune, Hardware, Llama, Precision, Recipe, Sampling};
use typetorch_tests::process::{alone, alone_with, status_mib};
use typetorch_tests::simulator::Simulator;

use crate::finetune::{assert_close, losses, recipe, text};
use crate::load;

const CPU: AnyDevice = AnyDevice::Cpu(0);

/// It has 24.2 MB of weights.
const CONFIG: &str = r#"{"vocab_size": 97, "hidden_size": 128, "intermediate_size": 528,
    "num_hidden_layers": 24, "num_attention_heads": 4, "num_key_value_heads": 2,
    "tie_word_embeddings": true}"#;

fn compare(all_budgets: &[&str]) -> Result<()> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("config.json"), CONFIG)?;
    let mut new = Llama::<Cpu>::new(&Config::parse(CONFIG)?, Cpu);
    new.part_mut("model.embed_tokens")?.map_parameters(|_, x| x * 0.05)?;
    new.save(folder.path().join("model.safetensors"))?;
    assert!(new.parameter_count() * 4 > 3 * 8_000_000);

    let (whole, resting) = (|| load(folder.path(), CPU), || outline(|| load(folder.path(), CPU)));
    let generate = |model: &Llama<AnyDevice>| {
        model.generate(&[5, 6, 7], 4, Sampling::default())?.collect::<Result<Vec<_>>>()
    };
    let train = |model: Llama<AnyDevice>, lora, hardware: Hardware<'_>| {
        let recipe = Recipe { batch: 2, ..recipe(lora, Precision::F32) };
        losses(&mut Finetune::new(model.erase_dtypes(), text(2), &recipe, 3, hardware, false)?, 3)
    };
    let expected_text = generate(&whole()?)?;
    let expected = [None, Some(2)].map(|lora| train(whole()?, lora, Hardware::Replicas(&[CPU])));
    for text in all_budgets {
        let (mut model, budgets) = (resting()?, text.parse()?);
        println!("{}", model.spread_to_generate(&budgets, 3, 4)?);
        assert_eq!(generate(&model)?, expected_text);
        drop(model);
        // Weights that train need a host to rest on.
        let ways = [None, Some(2)].into_iter().zip(&expected).skip(text.contains("cpu").into());
        for (lora, expected) in ways {
            let found = train(resting()?, lora, Hardware::Spread(&budgets))?;
            assert_close(&found, expected.as_ref().unwrap(), 2e-4);
        }
    }
    Ok(())
}

#[test]
fn small_devices_run_and_train_a_model_of_three_times_their_memory() {
    let budgets = match Simulator::find() {
        Some(_) => &["auto", "cuda:1=8MB", "cuda:0=8MB,cuda:2=8MB,cpu=4MB"][..],
        None => &["cpu=8MB", "cpu:1=8MB,cpu=8MB"],
    };
    alone_with(&[("SIM_CUDA_BYTES", "8000000")], || compare(budgets).unwrap());
}

#[test]
fn seventy_billion_parameters_are_counted_and_planned_in_little_memory() {
    let config = r#"{"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672,
        "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}"#;
    alone(|| {
        let before = status_mib("VmHWM");
        let model = outline(|| Llama::<_, bf16>::new(&Config::parse(config).unwrap(), CPU));
        assert_eq!(model.parameter_count(), 70_553_706_496);
        let budgets = "cuda:0=20GiB,cuda:1=20GiB,cpu=64GiB".parse().unwrap();
        let plan = Plan::for_inference(&model, &budgets).unwrap();
        assert_eq!(
            (plan.to_string().lines().count(), model.summary().to_string().lines().count()),
            (7, 16)
        );
        assert!(status_mib("VmHWM") - before < 100);
    });
}
