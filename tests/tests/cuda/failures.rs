//! After a kernel has failed, calls give errors, and values can be dropped.

use typetorch::ErrorKind;
use typetorch::nn::Linear;
use typetorch::optim::AdamW;
use typetorch::prelude::*;
use typetorch::tch::Kind::Float;

use crate::support::{HOST, MIB, on_cards, random};

/// Queues a kernel that fails on `card`.
fn look_up_a_bad_index(card: AnyDevice) {
    let index = tch::Tensor::from_slice(&[9_i64]).to(card.into());
    drop(tch::Tensor::ones([4], (Float, card.into())).index_select(0, &index));
}

#[track_caller]
fn assert_lost<T>(outcome: typetorch::Result<T>) {
    let error = outcome.err().expect("an error");
    assert_eq!(error.kind(), ErrorKind::DeviceLost, "{error}");
    assert!(error.to_string().contains("must restart"), "{error}");
}

#[test]
fn an_upload_that_meets_a_failed_kernel_is_an_error_and_so_is_all_that_follows() {
    on_cards(|[card]| {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.safetensors");
        let model = vec![random(&[20 * MIB], Float)];
        model.save(&path)?;
        let mut there = model.to_device(card)?;
        let prefetched = [random(&[8], Float)].into_iter().prefetch_to(card).next().unwrap()?;
        let mut layer = Linear::<4, 4, AnyDevice>::new(card);
        let mut optimizer = AdamW::new(&layer, 0.1)?;
        layer.weight.sum().backward();
        let mut parallel = DataParallel::new(Linear::<4, 4, Cpu>::new(Cpu), [HOST, card])?;

        look_up_a_bad_index(card);
        assert_lost(model.to_device(card));
        assert_lost(there.to_device(HOST));
        assert_lost(there.save(&path));
        assert_lost(there.load(&path));
        assert_lost(layer.clip_gradient_norm(1.0));
        assert_lost(optimizer.step(&mut layer));
        let x = Tensor::<S2<6, 4>, f32, _>::ones(Cpu);
        assert_lost(parallel.backward(&x, |_, layer, x| Ok(Loss::sum(layer.forward(&x).sum()))));
        drop((prefetched, there, layer, optimizer, parallel));
        // The checkpoint is whole, and the host still works.
        model.to_device(HOST)?.load(&path)?;
        Ok(())
    });
}

#[test]
fn a_download_that_meets_a_failed_kernel_is_an_error() {
    on_cards(|[card]| {
        let there = vec![random(&[20 * MIB], Float)].to_device(card)?;
        look_up_a_bad_index(card);
        assert_lost(there.to_device(HOST));
        Ok(())
    });
}
