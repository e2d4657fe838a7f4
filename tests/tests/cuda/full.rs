//! On a card with little or no free memory, a call succeeds, or fails with `OutOfMemory` and changes
//! nothing.

use typetorch::ErrorKind;
use typetorch::nn::Linear;
use typetorch::optim::AdamW;
use typetorch::prelude::*;
use typetorch::tch::Kind::{self, BFloat16, Float};

use crate::support::{HOST, MIB, assert_same, convert, on_cards, put, random, read, zeros_like};

fn bytes(len: i64, card: AnyDevice) -> Option<tch::Tensor> {
    tch::Tensor::f_empty([len], (Kind::Uint8, card.into())).ok()
}

/// Takes all the memory that `card` has left.
fn fill(card: AnyDevice) -> Vec<tch::Tensor> {
    let sizes = (9..40).rev().map(|power| 1 << power);
    sizes.flat_map(|len| std::iter::from_fn(move || bytes(len, card))).collect()
}

/// Calls `attempt` on a full card, and again each time that one of `steps`, in bytes, has been
/// freed. Returns whether each attempt succeeded.
fn sweep(
    card: AnyDevice,
    steps: impl Iterator<Item = i64>,
    mut attempt: impl FnMut() -> typetorch::Result<()>,
) -> Vec<bool> {
    let allocated = || card.memory().unwrap().unwrap().allocated;
    let slack: Vec<_> = steps.map(|len| bytes(len, card)).collect();
    let _ballast = fill(card);
    let attempt = |freed| {
        drop(freed);
        let before = allocated();
        let Err(error) = attempt() else { return true };
        assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
        assert!(allocated() <= before + MIB as u64, "the failure keeps memory: {error}");
        false
    };
    [None].into_iter().chain(slack).map(attempt).collect()
}

/// Steps as small as the allocator's, and then large ones for a real card's coarser segments.
fn fine() -> impl Iterator<Item = i64> {
    [512; 160].into_iter().chain([2 * MIB, 24 * MIB, 64 * MIB])
}

fn coarse() -> impl Iterator<Item = i64> {
    [MIB, 3 * MIB, 11 * MIB, 2 * MIB, 24 * MIB, 64 * MIB, 64 * MIB].into_iter()
}

#[track_caller]
fn assert_fails_then_succeeds(outcomes: &[bool]) {
    std::assert_matches!(outcomes, [false, .., true]);
}

#[track_caller]
fn assert_all_succeed(outcomes: &[bool]) {
    assert!(!outcomes.contains(&false), "{outcomes:?}");
}

/// Small tensors of every layout, as views of `tables`.
fn views(tables: &[tch::Tensor]) -> Vec<tch::Tensor> {
    let [turned, gapped, shared, plain @ ..] = tables else { panic!("too few tables") };
    let odd = [turned.tr(), gapped.narrow(1, 1, 5), shared.narrow(1, 0, 2), shared.narrow(1, 1, 2)];
    odd.into_iter().chain(plain.iter().map(tch::Tensor::shallow_clone)).collect()
}

fn tables() -> Vec<tch::Tensor> {
    (0..24).map(|_| random(&[20, 12], Float)).collect()
}

/// 40 tensors of 2 MB.
fn large() -> Vec<tch::Tensor> {
    (0..40).map(|_| random(&[500_000], Float)).collect()
}

#[test]
fn leaving_a_card_and_saving_from_it_need_no_free_memory() {
    on_cards(|[card]| {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.safetensors");
        let source = [tables(), large()].into_iter().flatten().collect::<Vec<_>>();
        let (model, there) = (views(&source), views(&put(&source, card, Float)));
        assert_all_succeed(&sweep(card, coarse().take(4), || {
            assert_same(&there.to_device(HOST)?, HOST, &model);
            let cast = convert::<Cuda<0>, f32, Cpu, bf16>(&there)?;
            assert_same(&cast, HOST, &put(&model, HOST, BFloat16));
            there.save(&path)?;
            assert_same(&read(&path), HOST, &model);
            Ok(())
        }));
        Ok(())
    });
}

#[test]
fn a_full_card_can_be_left_for_another() {
    on_cards(|[full, other]| {
        let source = tables();
        let (model, there) = (views(&source), views(&put(&source, full, Float)));
        assert_all_succeed(&sweep(full, fine(), || {
            assert_same(&there.to_device(other)?, other, &model);
            let cast = convert::<Cuda<0>, f32, Cuda<1>, bf16>(&there)?;
            assert_same(&cast, other, &put(&model, HOST, BFloat16));
            Ok(())
        }));
        Ok(())
    });
}

#[test]
fn an_activation_with_gaps_leaves_a_full_card_and_passes_its_gradient_back() {
    on_cards(|[card]| {
        let weight = Parameter::new(Tensor::from_array([[1.0_f32, 2.0], [3.0, 4.0]], card));
        let column = (&weight * 2.0).select(Last, 1);
        let ballast = fill(card);
        let moved = column.to_device(Cpu)?;
        drop(ballast);
        assert_eq!(moved.to_vec(), [4.0, 8.0]);
        moved.square().sum().backward();
        assert_eq!(weight.grad().unwrap().to_array(), [[0.0, 16.0], [0.0, 32.0]]);
        Ok(())
    });
}

#[test]
fn a_load_needs_no_free_memory_whatever_the_dtypes_and_layouts() {
    on_cards(|[card]| {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.safetensors");
        let source = [tables(), large()].into_iter().flatten().collect::<Vec<_>>();
        let narrow = put(&source, HOST, BFloat16);
        views(&narrow).save(&path)?;
        let (expected, zeros) =
            (views(&put(&narrow, HOST, Float)), zeros_like(&source, HOST, Float));
        let mut there = put(&zeros, card, Float);
        assert_all_succeed(&sweep(card, coarse().take(5), || {
            there.iter_mut().zip(&zeros).for_each(|(table, zeros)| table.copy_(zeros));
            views(&there).load(&path)?;
            let found = put(&there, HOST, Float);
            assert_same(&views(&found), HOST, &expected);
            assert!(!found[1].select(1, 0).any().is_nonzero(), "a gap was written");
            Ok(())
        }));
        Ok(())
    });
}

#[test]
fn a_move_onto_a_nearly_full_card_is_all_or_nothing() {
    on_cards(|[card]| {
        let source = tables();
        let (model, there) = (views(&source), views(&put(&source, card, Float)));
        let narrow = put(&model, HOST, BFloat16);
        let widened = put(&narrow, HOST, Float);
        type Call<'a> = &'a dyn Fn() -> typetorch::Result<Vec<tch::Tensor>>;
        let calls: [(Call<'_>, _); 6] = [
            (&|| model.to_device(card), &model),
            (&|| there.to_device(card), &model),
            (&|| there.to_dtype::<bf16>(), &narrow),
            (&|| convert::<Cpu, bf16, Cuda<0>, f32>(&narrow), &widened),
            (&|| Ok(model.replicate([HOST, card, card])?.remove(2)), &model),
            (&|| [views(&source)].into_iter().prefetch_to(card).next().unwrap(), &model),
        ];
        for (call, expected) in calls {
            assert_fails_then_succeeds(&sweep(card, fine(), || {
                assert_same(&call()?.to_device(HOST)?, HOST, expected);
                Ok(())
            }));
        }
        assert_same(&there, card, &model);
        Ok(())
    });
}

#[test]
fn a_large_move_that_does_not_fit_hands_the_value_back() {
    on_cards(|[card]| {
        let model = large();
        let mut value = Some(put(&model, HOST, Float));
        assert_fails_then_succeeds(&sweep(card, coarse(), || {
            match value.take().unwrap().into_device(card) {
                Ok(moved) => assert_same(value.insert(moved), card, &model),
                Err(rejected) => {
                    let error = rejected.error().clone();
                    assert_same(value.insert(rejected.into_value()), HOST, &model);
                    return Err(error);
                }
            }
            Ok(())
        }));
        Ok(())
    });
}

fn snapshot(value: &impl Parameters) -> Vec<tch::Tensor> {
    let parameters = value.flatten_parameters();
    let gradients = parameters.iter().filter_map(|parameter| parameter.grad());
    let buffers = value.named_buffers().into_iter().map(|(_, buffer)| buffer);
    let all: Vec<Tensor> =
        parameters.iter().map(|p| p.detach()).chain(gradients).chain(buffers).collect();
    all.to_device(Cpu).unwrap().into_iter().map(Tensor::into_tch).collect()
}

#[track_caller]
fn assert_close(found: &[tch::Tensor], expected: &[tch::Tensor]) {
    assert_eq!(found.len(), expected.len());
    assert!(found.iter().zip(expected).all(|(a, b)| a.allclose(b, 1e-4, 1e-6, false)));
}

#[test]
fn a_clip_and_an_optimizers_step_change_everything_or_nothing() {
    on_cards(|[card]| {
        let source = tables();
        let start = |device: AnyDevice| {
            let wide = put(&source[..2], device, Kind::Double);
            let mut tensors = views(&put(&source[..6], device, Float));
            tensors.extend(wide);
            let model: Vec<Parameter> =
                tensors.into_iter().map(|x| Parameter::new(Tensor::from_tch(x).unwrap())).collect();
            model.iter().for_each(|parameter| parameter.square().sum().backward());
            (AdamW::new(&model, 0.1).unwrap(), model)
        };
        let (mut run, mut reference) = (start(card), start(HOST));
        type Run = (AdamW, Vec<Parameter>);
        let calls: [fn(&mut Run) -> typetorch::Result<()>; 3] = [
            |(_, model)| model.clip_gradient_norm(1.0).map(drop),
            |(optimizer, model)| optimizer.step(model),
            |(optimizer, model)| optimizer.step(model),
        ];
        for call in calls {
            let (before, mut done) = (snapshot(&run), false);
            assert_fails_then_succeeds(&sweep(card, fine(), || {
                if !done {
                    call(&mut run).inspect_err(|_| assert_same(&snapshot(&run), HOST, &before))?;
                    done = true;
                }
                Ok(())
            }));
            call(&mut reference)?;
            assert_close(&snapshot(&run), &snapshot(&reference));
        }
        Ok(())
    });
}

#[test]
fn a_replica_that_runs_out_of_memory_says_so_and_the_step_can_be_tried_again() {
    on_cards(|[card]| {
        let x = Tensor::<S2<40, 8>, f32, _>::randn(Cpu);
        let start = |devices: &[AnyDevice]| -> typetorch::Result<_> {
            manual_seed(1);
            let parallel = DataParallel::new(Linear::<8, 8, Cpu>::new(Cpu), devices)?;
            Ok((AdamW::new(parallel.model(), 0.1)?, parallel))
        };
        let step = |(optimizer, parallel): &mut (AdamW, DataParallel<Linear<8, 8, AnyDevice>>)| {
            parallel.step(optimizer, &x, |_, layer, x| {
                // One call that panics, one that gives tch's error, and one that gives anyhow's.
                let hidden = layer.forward(&x);
                drop((
                    hidden.as_tch().f_exp()?,
                    anyhow::Context::context(hidden.try_add(&x), "adding")?,
                ));
                Ok(Loss::sum(hidden.tanh().sum()))
            })
        };
        let weights =
            |layer: &Linear<8, 8, AnyDevice>| [layer.weight.as_tch().to(tch::Device::Cpu)];
        let mut reference = start(&[HOST])?;
        step(&mut reference).and_then(|_| step(&mut reference))?;
        for devices in [&[card][..], &[card, HOST], &[HOST, card]] {
            let mut run = start(devices)?;
            // A real card loads its kernels and makes cuBLAS's workspace in the first step.
            step(&mut run)?;
            let (before, mut done) = (weights(run.1.model()), false);
            assert_fails_then_succeeds(&sweep(card, fine(), || {
                if !done {
                    step(&mut run)
                        .inspect_err(|_| assert_same(&weights(run.1.model()), HOST, &before))?;
                    done = true;
                }
                Ok(())
            }));
            assert_close(&weights(run.1.model()), &weights(reference.1.model()));
        }
        Ok(())
    });
}

#[test]
fn a_survivor_of_a_move_keeps_only_its_own_memory_on_the_card() {
    on_cards(|[card]| {
        let survivor = tables().to_device(card)?.swap_remove(0);
        assert!(card.memory()?.unwrap().allocated <= 1024 && survivor.numel() == 240);
        Ok(())
    });
}
