//! A part of a model is counted, optimised, saved, moved and switched by itself.

use typetorch::optim::{AdamW, Sgd};
use typetorch::prelude::*;
use typetorch::{ErrorKind, Result};
use typetorch_tests::devices_but_mps;

use crate::model::*;

fn give_gradients(model: &impl Parameters) {
    model.flatten_parameters().iter().for_each(|parameter| parameter.sum().backward());
}

#[test]
fn patterns_add_and_remove() -> Result<()> {
    let net = net(1.0, Cpu);
    let part = net.part("**.bias")?.except("norm")?.and(" head.weight ")?;
    let paths: Vec<_> = part.named_parameters().into_iter().map(|named| named.0).collect();
    assert_eq!(
        (paths, part.parameter_count()),
        (["body.bias", "head.weight", "head.bias"].map(String::from).into(), 8)
    );
    assert!(
        refused(net.part("haed"), ErrorKind::Invalid, "")
            .to_string()
            .contains("did you mean `head`?")
    );
    Ok(())
}

#[test]
fn a_backbone_stays_in_evaluation_mode() -> Result<()> {
    let mut net = net(1.0, Cpu);
    net.part_mut("norm")?.eval();
    assert_eq!((net.norm.mode, net.dropout.mode), (Mode::Eval, Mode::Train));
    net.part_mut("dropout")?.eval();
    assert_eq!(net.dropout.mode, Mode::Eval);
    Ok(())
}

#[test]
fn its_optimizer_steps_the_part_or_the_whole_and_leaves_the_rest() -> Result<()> {
    let mut net = net(1.0, Cpu);
    let mut optimizer = Sgd::new(&net.part("head")?, 0.25)?;
    give_gradients(&net);
    optimizer.step(&mut net.part_mut("head")?)?;
    optimizer.step(&mut net)?;
    assert_eq!(firsts(&net)[..4], [0.5, 1.0, 1.0, 1.0]);
    assert_eq!(firsts(&net.head), [0.5, 0.5]);

    let mut parallel = DataParallel::new(net, [0, 1].map(AnyDevice::Cpu))?;
    let x = Tensor::<shape![Batch, 2], f32, _>::ones_sized([2, 2], Cpu);
    let mut optimizer = Sgd::new(&parallel.model().part("body.bias")?, 0.25)?;
    parallel.step(&mut optimizer, &x, |_, net, x| Ok(Loss::sum(net.body.forward(&x).sum())))?;
    assert_eq!(firsts(&parallel.model().body), [0.5, 0.5]);
    Ok(())
}

#[test]
fn it_saves_and_loads_under_the_models_paths() -> anyhow::Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("adapter.safetensors");
    let (mut trained, mut fresh) = (net(2.0, Cpu), net(1.0, Cpu));
    trained.part("norm")?.save(&path)?;
    assert!(Checkpoint::open(&path)?.shapes().all(|(key, _)| key.starts_with("norm.")));
    fresh.part_mut("norm")?.load(&path)?;
    assert_eq!(firsts(&fresh)[..4], [1.0, 1.0, 2.0, 2.0]);
    assert!(fresh.part("norm")?.load(&path).is_err());

    let mut optimizer = AdamW::new(&trained.part("head.bias")?, 0.1)?;
    give_gradients(&trained);
    optimizer.step(&mut trained)?;
    (trained.part("head.bias")?, &optimizer).save(&path)?;
    let mut resumed = AdamW::new(&fresh.part("head.bias")?, 0.0)?;
    (fresh.part_mut("head.bias")?, &mut resumed).load(&path)?;
    assert_eq!(
        (firsts(&fresh.head)[1], firsts(&resumed)),
        (firsts(&trained.head)[1], firsts(&optimizer))
    );
    Ok(())
}

#[test]
fn it_is_copied_or_moved_without_the_rest() -> Result<()> {
    let (host, device) = (AnyDevice::Cpu(2), *devices_but_mps().last().unwrap());
    let mut net = net(1.0, host);
    let mut copy = net.part("**.weight")?.to_device(device)?;
    assert_eq!((copy.len(), copy.parameter_count(), copy.devices()), (3, 6, vec![device]));
    copy.map_parameters(|_, weight| weight * 3)?;
    net.part_mut("**.weight")?.lerp_towards(&copy, 1.0)?;
    assert_eq!(firsts(&net)[..4], [3.0, 1.0, 3.0, 1.0]);

    assert_eq!(net.part_mut("head")?.move_to(device).unwrap_err().kind(), ErrorKind::Tie);
    assert_eq!(net.devices(), [host]);
    let weight = net.body.weight.tied();
    net.part_mut("norm")?.move_to(device)?;
    assert_eq!((net.norm.devices(), net.head.devices()), (vec![device], vec![host]));
    assert!(weight.as_tch().is_set_to(net.body.weight.as_tch()));
    Ok(())
}
