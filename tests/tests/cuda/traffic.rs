//! How many copies and waits a transfer takes, by the simulator's counters.

use typetorch::prelude::*;
use typetorch::tch::Kind::{BFloat16, Float};
use typetorch_tests::simulator::Simulator;

use crate::support::{HOST, MIB, assert_same, convert, put, random, read, simulated, zeros_like};

fn small_tensors(elements: i64) -> Vec<tch::Tensor> {
    (0..2000).map(|i| random(&[1 + i * 7919 % elements], Float)).collect()
}

/// The result of `call`, which must take few copies, kernels and waits.
#[track_caller]
fn in_few_steps<T>(simulator: Simulator, call: impl FnOnce() -> typetorch::Result<T>) -> T {
    simulator.reset_counters();
    let result = call().unwrap();
    let copies = [c"uploads", c"downloads", c"peer_copies", c"local_copies"];
    let copies: usize = copies.into_iter().map(|name| simulator.count(name)).sum();
    let (kernels, waits) = (simulator.count(c"kernels"), simulator.count(c"waits"));
    assert!(copies <= 32 && kernels <= 8, "{copies} copies and {kernels} kernels");
    assert!((1..=6).contains(&waits), "{waits} waits");
    result
}

#[test]
fn two_thousand_small_tensors_take_few_copies_in_every_direction() {
    simulated(|simulator, [first, second]| {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("model.safetensors");
        for elements in [1000, 10_000] {
            let model = small_tensors(elements);
            assert_same(&in_few_steps(simulator, || model.to_device(first)), first, &model);

            let there = put(&model, first, Float);
            for device in [HOST, first, second] {
                assert_same(&in_few_steps(simulator, || there.to_device(device)), device, &model);
            }
            in_few_steps(simulator, || there.save(&path));
            assert_same(&read(&path), HOST, &model);
            for kind in [Float, BFloat16] {
                let mut loaded = zeros_like(&model, first, kind);
                in_few_steps(simulator, || loaded.load(&path));
                assert_same(&loaded, first, &put(&model, HOST, kind));
            }
        }
        Ok(())
    });
}

#[test]
fn slices_with_gaps_go_up_together_too() {
    simulated(|simulator, [card]| {
        let model: Vec<_> = (0..2000).map(|_| random(&[8, 8], Float).narrow(1, 2, 3)).collect();
        assert_same(&in_few_steps(simulator, || model.to_device(card)), card, &model);
        Ok(())
    });
}

#[test]
fn a_cast_happens_on_the_side_that_sends_fewer_bytes() {
    simulated(|simulator, [first, _]| {
        let wide = [random(&[MIB], Float)];
        let narrow = put(&wide, HOST, BFloat16);
        let (wide_there, narrow_there) = (put(&wide, first, Float), put(&narrow, first, BFloat16));
        simulator.reset_counters();
        convert::<Cpu, f32, Cuda<0>, bf16>(&wide)?;
        convert::<Cpu, bf16, Cuda<0>, f32>(&narrow)?;
        convert::<Cuda<0>, f32, Cpu, bf16>(&wide_there)?;
        convert::<Cuda<0>, bf16, Cpu, f32>(&narrow_there)?;
        convert::<Cuda<0>, f32, Cuda<1>, bf16>(&wide_there)?;
        convert::<Cuda<0>, bf16, Cuda<1>, f32>(&narrow_there)?;
        let sent = [c"uploaded_bytes", c"downloaded_bytes", c"peer_bytes"];
        // One more number comes down, which shows that nothing overflowed.
        assert_eq!(sent.map(|name| simulator.count(name) / 1024), [4096; 3]);
        Ok(())
    });
}

#[test]
fn replicas_are_packed_once_and_in_flight_together() {
    simulated(|simulator, cards: [_; 3]| {
        // The source's elements, and the MiB of pinned memory that one packing of them takes.
        for (elements, pinned) in [(256, 0), (2 * MIB, 8), (10 * MIB, 40), (25 * MIB, 48)] {
            let model = vec![random(&[elements], Float)];
            simulator.reset_counters();
            let replicas = model.replicate(cards)?;
            assert_eq!(simulator.count(c"pinned_total") as i64 / MIB, pinned);
            assert_eq!(simulator.count(c"uploaded_bytes") as i64, 3 * 4 * elements);
            assert_eq!(simulator.count(c"busy_cards"), 3);
            replicas
                .iter()
                .zip(cards)
                .for_each(|(replica, card)| assert_same(replica, card, &model));
        }
        Ok(())
    });
}

#[test]
fn the_shards_of_a_batch_are_in_flight_together() {
    simulated(|simulator, cards: [_; 3]| {
        let batch = Tensor::<S2<900, 1024>, f32, _>::randn(Cpu);
        let shards = batch.scatter(cards)?;
        assert_eq!(simulator.count(c"busy_cards"), 3);
        assert_eq!(shards.gather(Cpu)?.to_vec(), batch.to_vec());
        Ok(())
    });
}

#[test]
fn a_working_copy_and_its_gradients_take_few_copies() {
    simulated(|simulator, [card]| {
        let model: Vec<_> = small_tensors(1000).iter().map(|x| x.set_requires_grad(true)).collect();
        let copy = in_few_steps(simulator, || model.value_on(card));
        let loss = tch::Tensor::cat(&copy, 0).square().sum(None);
        simulator.reset_counters();
        loss.backward();
        assert!(simulator.count(c"downloads") <= 32 && simulator.count(c"waits") <= 6);
        assert!(model.iter().all(|x| x.grad().equal(&(x * 2_i64))));
        Ok(())
    });
}
