//! timm's ResNet-18 gives PyTorch's results. It downloads the model: `make test-models`.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use anyhow::Result;
use typetorch::prelude::*;
use typetorch_examples::hub::Source;
use typetorch_examples::resnet::{Class, Images, Pretrained, ResNet18};

const REPOSITORY: &str = "timm/resnet18.a1_in1k";

/// Where `reference.py` has written its files.
static FOLDER: LazyLock<&Path> = LazyLock::new(|| {
    let folder = Path::new(concat!(env!("CARGO_TARGET_TMPDIR"), "/resnet18"));
    fs::create_dir_all(folder).unwrap();
    let python = env::var_os("TYPETORCH_PYTHON").expect("`make test-models` sets up Python");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/resnet18/reference.py");
    let source = Source::new(REPOSITORY).unwrap();
    let [config, _] = ["config.json", "model.safetensors"].map(|file| source.file(file).unwrap());
    let folders = [folder, config.parent().unwrap()];
    assert!(Command::new(python).arg(script).args(folders).status().unwrap().success());
    folder
});

fn expected<S: Shape>(key: &str) -> Result<Tensor<S, f32, Cpu>> {
    let tensors = tch::Tensor::read_safetensors(FOLDER.join("expected.safetensors"))?;
    Ok(Tensor::from_tch(HashMap::<_, _>::from_iter(tensors).remove(key).unwrap())?)
}

fn check<D: Device>(model: &ResNet18<D>, device: D) -> Result<()> {
    assert_eq!(model.parameter_count(), 11_689_512);
    let images: Images<Batch, 3, f32, D> = expected("images")?.to_device(device)?;
    let logits = no_grad(|| model.forward(&images)).to_device(Cpu)?;
    let difference = (logits - expected::<(Batch, Class)>("logits")?).abs().max().item();
    assert!(difference < 1e-4, "the logits on {device} differ by {difference}");
    Ok(())
}

#[test]
fn the_original_the_moved_model_and_each_replica_agree_with_pytorch() -> Result<()> {
    let original = Pretrained::open(REPOSITORY)?.load(Cpu)?;
    check(&original, Cpu)?;
    check(&original.to_device(CpuN::<1>)?, CpuN::<1>)?;

    let (first, second) = original.replicate((CpuN::<1>, CpuN::<2>))?;
    check(&first, CpuN::<1>)?;
    check(&second, CpuN::<2>)
}

#[test]
fn an_image_file_becomes_timms_input() -> Result<()> {
    let checkpoint = Pretrained::open(REPOSITORY)?;
    let images: Images<Batch, 3, f32, Cpu> = expected("images")?;
    // One level of 255 is 0.0175 after normalising. JPEG decoders differ by a few.
    for (file, row, mean, max) in [
        ("photo.png", 0, 0.002, 0.04),
        ("wide.png", 1, 0.002, 0.04),
        ("photo.jpg", 0, 0.01, 0.1),
        ("sideways.PNG", 0, 0.03, 0.5),
    ] {
        let difference =
            (checkpoint.image(&FOLDER.join(file))? - images.narrow(Batch, row, 1)).abs();
        let found = (difference.mean().item(), difference.max().item());
        assert!(found.0 < mean && found.1 < max, "{file}: {found:?}");
    }
    Ok(())
}

#[test]
fn a_photograph_gets_pytorchs_class_by_name() -> Result<()> {
    let checkpoint = Pretrained::open(REPOSITORY)?;
    let logits = checkpoint.load(Cpu)?.forward(&checkpoint.image(&FOLDER.join("photo.jpg"))?);
    let class = logits.argmax().item();
    assert_eq!(class, expected::<(Batch, Class)>("logits")?.select(Batch, 0).argmax().item());
    assert_eq!(checkpoint.class_names()?[class as usize], "bow tie, bow-tie, bowtie");
    Ok(())
}

#[test]
fn unusable_images_and_configs_are_named() -> Result<()> {
    let (checkpoint, folder) = (Pretrained::open(REPOSITORY)?, tempfile::tempdir()?);
    let path = |name| folder.path().join(name);
    fs::write(path("text.jpg"), "not an image")?;
    fs::write(path("cut.png"), &fs::read(FOLDER.join("photo.png"))?[..5000])?;
    image::RgbImage::new(1, 5000).save(path("thread.png"))?;
    for name in ["missing.png", "text.jpg", "cut.png", "thread.png"] {
        let message = checkpoint.image(&path(name)).unwrap_err().to_string();
        assert!(message.contains(&format!("{name} as a PNG or JPEG image")), "{message}");
    }

    let config = Source::new(REPOSITORY)?.read("config.json")?;
    for (from, to) in
        [("resnet18", "resnet50"), ("bicubic", "lanczos"), ("center", "squash"), ("0.95", "0.001")]
    {
        fs::write(path("config.json"), config.replace(from, to))?;
        let error = Pretrained::open(folder.path().to_str().unwrap()).err().unwrap();
        assert!(format!("{error:#}").contains(to), "{error:#}");
    }
    Ok(())
}
