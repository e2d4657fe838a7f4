//! GPT-2's published checkpoints give PyTorch's results. It downloads them: `make test-models`.

mod cards;

use std::fs;

use anyhow::Result;
use typetorch::prelude::*;
use typetorch_examples::gpt2::{Cache, Gpt2, Pretrained, Seq, Vocab};
use typetorch_examples::hub::Source;

const PROMPT: &str = "The capital of France is";

/// What `transformers` gives on PyTorch 2.16 for `PROMPT`.
struct Figures {
    repository: &'static str,
    parameters: usize,
    top_tokens: [i64; 3],
    top_logits: [f32; 3],
    after_12_tokens: &'static str,
}

const DISTILGPT2: Figures = Figures {
    repository: "distilbert/distilgpt2",
    parameters: 81_912_576,
    top_tokens: [262, 1363, 783],
    top_logits: [-57.3821, -57.7406, -58.2412],
    after_12_tokens: " the capital of the French Republic. The capital of France is",
};

const GPT2: Figures = Figures {
    repository: "openai-community/gpt2",
    parameters: 124_439_808,
    top_tokens: [262, 783, 257],
    top_logits: [-100.2498, -100.8175, -100.8555],
    after_12_tokens: " the capital of the French Republic, and the capital of the",
};

fn complete<D: Device>(checkpoint: &Pretrained, model: &Gpt2<D>, prompt: &str) -> Result<String> {
    let mut text = Vec::new();
    checkpoint.complete(model, prompt, 12, &mut text)?;
    Ok(String::from_utf8(text)?)
}

impl Figures {
    fn check<D: Device>(&self, checkpoint: &Pretrained, model: &Gpt2<D>) -> Result<()> {
        assert_eq!(model.parameter_count(), self.parameters);

        let tokens = model.batch(&checkpoint.encode(PROMPT)?)?;
        let logits = no_grad(|| model.forward(&tokens, &mut Cache::default()));
        let (logits, top) = logits.select(Batch, 0).topk(Vocab, Const::<3>);
        assert_eq!(top.to_array(), self.top_tokens);
        let expected = Tensor::from_array(self.top_logits, logits.device());
        assert!((&logits - expected).abs().max().item() < 1e-3, "{logits}");

        assert_eq!(complete(checkpoint, model, PROMPT)?, [PROMPT, self.after_12_tokens].concat());
        Ok(())
    }
}

#[test]
fn the_original_the_moved_model_and_each_replica_agree_with_pytorch() -> Result<()> {
    for figures in [DISTILGPT2, GPT2] {
        let checkpoint = Pretrained::open(figures.repository)?;
        let original = checkpoint.load(Cpu)?;
        figures.check(&checkpoint, &original)?;

        let moved: Gpt2<CpuN<1>> = original.to_device(CpuN::<1>)?;
        figures.check(&checkpoint, &moved)?;
        drop(moved);

        for replica in original.replicate(&[select_device(), AnyDevice::Cpu(2)][..])? {
            figures.check(&checkpoint, &replica)?;
        }
    }
    Ok(())
}

#[test]
fn a_cache_changes_no_logit_and_moves_with_its_model() -> Result<()> {
    let checkpoint = Pretrained::open(DISTILGPT2.repository)?;
    let model = checkpoint.load(Cpu)?;
    let tokens = model.batch(&checkpoint.encode(PROMPT)?)?;
    let at_once = no_grad(|| model.forward(&tokens, &mut Cache::default()));

    let mut cache = Cache::default();
    drop(no_grad(|| model.forward(&tokens.narrow(Seq, 0, 2), &mut cache)));
    let (model, mut cache, rest) = (model, cache, tokens.narrow(Seq, 2, 3)).to_device(CpuN::<1>)?;
    let in_two = no_grad(|| model.forward(&rest, &mut cache)).to_device(Cpu)?;
    assert!((at_once - in_two).abs().max().item() < 1e-3);
    Ok(())
}

#[test]
fn a_folder_works_with_either_form_of_tokenizer() -> Result<()> {
    let hub = Source::new(DISTILGPT2.repository)?;
    for tokenizer in [&["tokenizer.json"][..], &["vocab.json", "merges.txt"]] {
        let folder = tempfile::tempdir()?;
        let name = folder.path().to_str().unwrap();
        let empty = Pretrained::open(name).err().unwrap();
        assert_eq!(empty.to_string(), format!("the folder {name} has no config.json"));

        for file in ["config.json", "model.safetensors"].iter().chain(tokenizer) {
            std::os::unix::fs::symlink(
                fs::canonicalize(hub.file(file)?)?,
                folder.path().join(file),
            )?;
        }
        let checkpoint = Pretrained::open(name)?;
        let model = checkpoint.load(Cpu)?;
        DISTILGPT2.check(&checkpoint, &model)?;
        // Most of these characters span several tokens.
        let text = complete(&checkpoint, &model, "日本語のテキスト")?;
        assert_eq!(text, "日本語のテキストを持つけている。");
    }
    Ok(())
}

#[test]
fn a_path_that_is_no_folder_is_not_looked_up_on_the_hub() {
    for name in ["./missing", "/no/such/folder", "a/b/c", "", "Cargo.toml"] {
        let message = Pretrained::open(name).err().unwrap().to_string();
        assert!(message.contains("is neither a folder nor a repository's name"), "{message}");
    }
}
