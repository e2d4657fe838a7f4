//! One seed gives one result, whichever thread draws first.

use std::time::Duration;

use typetorch::nn::Dropout;
use typetorch::prelude::*;
use typetorch_tests::{devices_but_mps, process::alone};

fn pause(milliseconds: usize) {
    std::thread::sleep(Duration::from_millis(milliseconds as u64));
}

#[test]
fn replicas_draw_the_same_masks_in_every_run() {
    alone(|| {
        let devices = [devices_but_mps(), devices_but_mps()].concat();
        let count = devices.len();
        let mut parallel = DataParallel::new(Dropout::new(0.5), devices).unwrap();
        let x = Tensor::<(Batch,), f32, _>::arange_over(0..count as i64, Cpu);
        let mut masks = |seed, reversed: bool| {
            manual_seed(seed);
            let drawn = parallel.infer(&x, |device, dropout, x| {
                let replica = x.item() as usize;
                pause(5 * if reversed { count - replica } else { replica });
                let ones = Tensor::<shape![Batch, 64], f32, _>::ones_sized([1, 64], device);
                let raw: Tensor<shape![Batch, 64], f32, _> =
                    Tensor::from_tch_on(ones.as_tch().randn_like(), device)?;
                Ok(dropout.forward(&ones) + ones.rand_like().cat(&raw, Batch).sum())
            });
            drawn.unwrap().to_vec()
        };
        assert_eq!(masks(1, false), masks(1, true));
        assert_ne!(masks(1, false), masks(2, false));
    });
}

#[test]
fn a_random_source_and_dropout_beside_it_draw_the_same_in_every_run() {
    alone(|| {
        for device in devices_but_mps() {
            let run = |source_is_slow: bool| {
                manual_seed(1);
                let source = (0..6).map(move |_| {
                    pause(if source_is_slow { 10 } else { 0 });
                    Tensor::<S1<16>, f32, _>::randn(device)
                });
                let consume = |batch: typetorch::Result<Tensor<S1<16>, f32>>| {
                    pause(if source_is_slow { 0 } else { 10 });
                    batch.unwrap().dropout(0.5, true).to_vec()
                };
                Vec::from_iter(source.prefetch_to(device).map(consume))
            };
            assert_eq!(run(false), run(true));
        }
    });
}

#[test]
fn a_source_that_seeds_itself_gets_that_seeds_numbers_and_leaves_the_consumers() {
    alone(|| {
        let draw = |seed| {
            manual_seed(seed);
            Tensor::<S1<4>, f32, _>::rand(Cpu).to_vec()
        };
        let expected = Vec::from_iter((0..3).map(draw));
        manual_seed(9);
        assert_eq!(Vec::from_iter((0..3).map(draw).prefetch_to(Cpu).flatten()), expected);
        assert_eq!(typetorch::Generator::of(Cpu).unwrap().initial_seed(), Ok(9));
    });
}
