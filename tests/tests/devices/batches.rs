//! The iterator that delivers batches on a device.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Result, bail};
use proptest::prelude::*;
use typetorch::prelude::*;
use typetorch_tests::{devices, seeded};

const LONG: Duration = Duration::from_secs(60);

#[derive(ToDevice)]
struct Samples<D: Device> {
    ids: Tensor<shape![Batch], i64, D>,
    /// Its count of owners is the number of batches alive.
    #[typetorch(skip)]
    alive: Arc<()>,
}

fn samples(ids: &[i64], alive: &Arc<()>) -> Samples<Cpu> {
    let ids = Tensor::from_tch(tch::Tensor::from_slice(ids)).unwrap();
    Samples { ids, alive: Arc::clone(alive) }
}

#[test]
fn thirty_three_samples_in_batches_of_thirteen_arrive_over_two_epochs_and_are_released()
-> Result<()> {
    for device in devices() {
        let alive = Arc::new(());
        for _epoch in 0..2 {
            let counter = Arc::clone(&alive);
            let starts = (0..33).step_by(13);
            let source =
                starts.map(move |at| samples(&Vec::from_iter(at..33.min(at + 13)), &counter));
            let batches = source.prefetch_to(device);
            assert_eq!(batches.size_hint(), (3, Some(3)));
            let mut seen = Vec::new();
            for batch in batches {
                let batch = batch?;
                assert_eq!(batch.device()?, Some(device));
                seen.push(batch.ids.to_vec());
            }
            assert_eq!(seen, [0..13, 13..26, 26..33].map(Vec::from_iter));
            assert_eq!(Arc::strong_count(&alive), 1);
        }
    }
    Ok(())
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn the_worker_runs_exactly_the_depth_ahead_and_stops_on_a_drop(depth in 1..6usize, taken in 1..9usize) {
        let alive = Arc::new(());
        let (made, log) = mpsc::channel();
        let counter = Arc::clone(&alive);
        let endless = (0..).map(move |id| {
            made.send(id).unwrap();
            samples(&[id], &counter)
        });
        let mut batches = endless.prefetch_to(CpuN::<1>).depth(depth);
        for id in 0..taken as i64 {
            prop_assert_eq!(batches.next().unwrap()?.ids.to_vec(), [id]);
        }
        // These are made with no further call of `next`.
        for _ in 0..taken + depth {
            log.recv_timeout(LONG)?;
        }
        drop(batches);
        prop_assert_eq!(log.recv_timeout(LONG), Err(mpsc::RecvTimeoutError::Disconnected));
        prop_assert_eq!(Arc::strong_count(&alive), 1);
    }
}

#[test]
fn an_error_in_the_source_keeps_its_place() {
    let source = (0..3)
        .map(|id| if id == 1 { bail!("bad file") } else { Ok(samples(&[id], &Arc::new(()))) });
    let outcomes = source.try_prefetch_to(CpuN::<1>).map(|batch: Result<_>| {
        batch.map(|batch| batch.ids.to_vec()).map_err(|error| error.to_string())
    });
    assert_eq!(Vec::from_iter(outcomes), [Ok(vec![0]), Err("bad file".into()), Ok(vec![2])]);
}

#[test]
fn a_missing_device_is_an_error_for_the_consumer() {
    let mut batches = [samples(&[0], &Arc::new(()))].into_iter().prefetch_to(Cuda::<99>);
    let error = batches.next().unwrap().err().unwrap();
    assert_eq!(error.kind(), typetorch::ErrorKind::Unavailable);
}

#[test]
fn a_panic_in_the_source_resumes_after_the_batches_before_it() {
    let source =
        (0..3).map(|id| if id == 1 { panic!("bad record") } else { samples(&[id], &Arc::new(())) });
    let mut batches = source.prefetch_to(Cpu);
    assert_eq!(batches.next().unwrap().unwrap().ids.to_vec(), [0]);
    let payload = panic::catch_unwind(AssertUnwindSafe(|| drop(batches.next()))).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"bad record"));
    assert!(batches.next().is_none());
}

#[test]
fn a_drop_does_not_hang_on_a_source_that_waits_for_the_consumer() {
    let (sender, receiver) = mpsc::channel();
    sender.send(1.5).unwrap();
    let mut batches = receiver.into_iter().prefetch_to(Cpu);
    assert_eq!(batches.next(), Some(Ok(1.5)));
    drop(batches);
    drop(sender);
}

#[test]
fn a_source_may_reuse_its_buffer_whatever_the_device() -> Result<()> {
    for device in devices() {
        let mut buffer = tch::Tensor::from(0i64);
        let batches = (0..4).map(move |id| buffer.fill_(id)).prefetch_to(device);
        let batches = batches.collect::<Result<Vec<_>, _>>()?;
        assert_eq!(Vec::from_iter(batches.iter().map(|id| id.int64_value(&[]))), [0, 1, 2, 3]);
    }
    Ok(())
}

#[test]
fn the_source_runs_in_the_consumers_gradient_mode() {
    let recorded = || {
        let source = (0..1).map(|_| tch::Tensor::from(1f32).set_requires_grad(true) * 2);
        source.prefetch_to(Cpu).next().unwrap().unwrap().requires_grad()
    };
    assert_eq!((recorded(), no_grad(recorded)), (true, false));
}

#[test]
fn a_process_exits_cleanly_while_an_item_is_still_being_made() {
    let errors = typetorch_tests::process::alone_with(&[], || {
        let slow = (0..2).map(|item| {
            let mut x = Tensor::<S2<8, 8>, f32, _>::ones(Cpu);
            while item == 1 && x.numel() > 0 {
                x = x.matmul(&x.rand_like()).softmax(Last);
            }
            x
        });
        assert!(slow.prefetch_to(Cpu).next().is_some());
    });
    assert!(errors.is_none_or(|errors| errors.is_empty()));
}
