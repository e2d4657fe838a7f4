//! Handles on one parameter can be used from several threads.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use typetorch::optim::Sgd;
use typetorch::prelude::*;
use typetorch_tests::process::alone;

type Weight = Parameter<S1<64>, f32, Cpu>;

fn train(mut weight: Weight) {
    let mut optimizer = Sgd::new(&weight, 1e-6).unwrap();
    for _ in 0..15_000 {
        weight.clear_gradients();
        weight.sum().backward();
        // The other thread may just have cleared the gradient.
        let _ = weight.clip_gradient_norm(100.0).and_then(|_| optimizer.step(&mut weight));
    }
}

#[test]
fn two_threads_train_one_parameter_while_a_third_reads_and_copies_its_gradient() {
    alone(|| {
        let (weight, done) = (Weight::new(Tensor::zeros(Cpu)), &AtomicBool::new(false));
        thread::scope(|scope| {
            let listed = weight.named_parameters();
            let reader = scope.spawn(move || {
                let mut seen = 0;
                while !done.load(Ordering::Relaxed) {
                    seen += listed[0].1.grad().map_or(0, |gradient| gradient.numel());
                    drop(listed.to_device(Cpu).unwrap());
                }
                seen
            });
            let trainers =
                [weight.tied(), weight.tied()].map(|weight| scope.spawn(|| train(weight)));
            let outcomes = trainers.map(|trainer| trainer.join());
            done.store(true, Ordering::Relaxed);
            assert!(reader.join().unwrap() > 0 && outcomes.iter().all(Result::is_ok));
        });
        assert!(weight.lt(0).all().item());
    });
}
