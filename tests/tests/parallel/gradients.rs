//! Several replicas give the result of one device.

use proptest::prelude::*;
use typetorch::optim::{AdamW, Optimizer};
use typetorch::prelude::*;
use typetorch_tests::{devices_but_mps, seeded};

use crate::model::{Reduction, assert_close, cpus, data, gradients, loss, net, weights};

const REDUCTIONS: [Reduction; 3] = [Reduction::Mean, Reduction::Sum, Reduction::Masked];

/// Runs batches of these sizes as one step, and compares with one device on all their rows.
fn check(devices: &[AnyDevice], seed: usize, sizes: &[usize], reduction: Reduction) {
    let batches: Vec<_> =
        sizes.iter().enumerate().map(|(index, &rows)| data(seed + index, rows)).collect();
    let mut parallel = DataParallel::new(net(seed), devices).unwrap();
    // A step before, whose gradients must not linger.
    parallel.backward(&data(99, 7), loss(reduction)).unwrap();
    let (last, earlier) = batches.split_last().unwrap();
    for batch in earlier {
        parallel.accumulate(batch, loss(reduction)).unwrap();
    }
    let value = parallel.backward(last, loss(reduction)).unwrap();

    let (alone, whole) = (net(seed), batches.gather(Cpu).unwrap());
    let (expected, items) = alone.loss(&whole, reduction);
    if items == Some(0) || whole.mask.numel() == 0 {
        assert_eq!((value, gradients(parallel.model())), (0.0, vec![]));
        return;
    }
    expected.backward();
    assert_close(&[value], &[expected.item()]);
    assert_close(&gradients(parallel.model()), &gradients(&alone));
}

#[test]
fn thirteen_rows_over_two_replicas_give_the_one_device_gradient() {
    for reduction in REDUCTIONS {
        for first in devices_but_mps() {
            devices_but_mps()
                .into_iter()
                .for_each(|second| check(&[first, second], 0, &[13], reduction));
        }
    }
}

#[test]
fn one_row_over_two_devices_gives_the_one_device_result() {
    check(&cpus(2), 0, &[1], Reduction::Mean);
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn any_batches_over_any_replicas_give_the_one_device_gradient(
        replicas in 1..=8usize,
        sizes in prop::collection::vec(prop_oneof![0..3usize, 0..20usize], 1..4),
        reduction in prop::sample::select(&REDUCTIONS[..]),
        seed in 0..1000usize,
    ) {
        check(&cpus(replicas), seed, &sizes, reduction);
    }
}

#[test]
fn training_follows_one_device_and_replicas_stay_bit_identical() {
    let mut alone = net(0);
    let mut parallel = DataParallel::new(
        net(0),
        [devices_but_mps(), cpus(1)].concat().into_iter().rev().collect::<Vec<_>>(),
    )
    .unwrap();
    let mut optimizers =
        [AdamW::new(&alone, 0.05).unwrap(), AdamW::new(parallel.model(), 0.05).unwrap()];
    for step in 0..20 {
        let batch = data(step, 13);
        alone.clear_gradients();
        alone.loss(&batch, Reduction::Mean).0.backward();
        optimizers[0].step(&mut alone).unwrap();

        let current = weights(parallel.model());
        let checked = parallel.step(&mut optimizers[1], &batch, |device, net, shard| {
            assert_eq!(weights(net), current);
            loss(Reduction::Mean)(device, net, shard)
        });
        checked.unwrap();
    }
    assert_close(&weights(&parallel.into_model()), &weights(&alone));
}

#[test]
fn inference_gathers_the_replicas_results_in_order() {
    let mut parallel = DataParallel::new(net(0), devices_but_mps()).unwrap();
    for rows in [0, 1, 13] {
        let batch = data(0, rows);
        let output = parallel.infer(&batch, |_, net, shard| Ok(net.forward(&shard.x))).unwrap();
        assert!(output.shape() == [rows, 3] && !output.requires_grad());
        assert_close(&output.to_vec(), &net(0).forward(&batch.x).to_vec());

        let both = parallel
            .infer_any(&batch, |_, net, shard| {
                Ok((net.forward(&shard.x), shard.mask).erase_device())
            })
            .unwrap();
        assert_eq!((both.0.to_vec(), both.1.to_vec()), (output.to_vec(), batch.mask.to_vec()));
    }
}
