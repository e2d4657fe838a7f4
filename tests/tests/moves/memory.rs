//! What moves take from the system, and give back. Each test has a process to itself.
#![cfg(target_os = "linux")]

use std::process::Command;

use typetorch::ErrorKind;
use typetorch::optim::AdamW;
use typetorch::prelude::*;

use crate::models::{Head, raw, values};

/// Whether this is the test's own process. If not, runs the test in one.
fn alone(test: &str) -> bool {
    if std::env::var_os("TYPETORCH_TEST_ALONE").is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command
        .args(["--exact", &format!("memory::{test}")])
        .env("TYPETORCH_TEST_ALONE", "1")
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && printed.contains("1 passed"), "{printed}");
    false
}

/// A figure of this process, in MiB.
fn status(field: &str) -> i64 {
    status_kib(field) / 1024
}

fn status_kib(field: &str) -> i64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<i64>().unwrap()
}

/// 64 tensors of 3 MiB and 2,000 small ones: 200 MiB.
fn model() -> Vec<tch::Tensor> {
    let sizes = [786_432; 64].into_iter().chain([1024; 2000]);
    sizes.map(|size| tch::Tensor::ones([size], tch::kind::FLOAT_CPU)).collect()
}

#[test]
fn a_move_takes_its_result_and_a_surviving_leaf_pins_little() {
    if alone("a_move_takes_its_result_and_a_surviving_leaf_pins_little") {
        let model = model();
        let before = status("VmRSS");
        let mut survivors = Vec::new();
        for round in 0..6 {
            let mut moved = model.to_device(CpuN::<1>).unwrap();
            assert!(status("VmRSS") - before >= 190);
            survivors.push(moved.swap_remove(60 + round));
        }
        assert!(
            status("VmHWM") - before < 200 + 64,
            "{} MiB at the peak",
            status("VmHWM") - before
        );
        assert!(status("VmRSS") - before < 6 * 8, "{} MiB kept", status("VmRSS") - before);
        assert!(survivors.iter().all(|survivor| survivor.eq(1).all().is_nonzero()));
    }
}

#[test]
fn thousands_of_moves_and_training_steps_leak_nothing() {
    if alone("thousands_of_moves_and_training_steps_leak_nothing") {
        let head = Head::new(Cpu);
        head.backward();
        let model = (head.weight.t(), head.weight.tied(), raw(&[64, 64]).narrow(1, 0, 9), head);
        let devices = [AnyDevice::Cpu(1), AnyDevice::Cpu(2)];
        let mut parallel = DataParallel::new(Head::new(Cpu), devices).unwrap();
        let mut optimizer = AdamW::new(parallel.model(), 1e-3).unwrap();
        let batch: Tensor<S2<9, 3>, f32, Cpu> = Tensor::randn(Cpu);
        let mut soak = |rounds| {
            for _ in 0..rounds {
                drop(model.replicate(devices).unwrap().to_dtype::<f16>().unwrap());
                drop(batch.scatter(devices).unwrap().gather(Cpu).unwrap());
                assert!(model.to_device(Cuda::<99>).is_err());
                parallel
                    .step(&mut optimizer, &batch, |_, head, x| {
                        Ok(Loss::sum(head.forward(&x).sum()))
                    })
                    .unwrap();
            }
            status_kib("RssAnon")
        };
        // The smallest allocation that `malloc` makes, once in each round, would come to 125 KiB.
        let (warm, later) = (soak(500), soak(4000));
        assert!(later - warm < 100, "{} KiB more", later - warm);
    }
}

#[test]
fn running_out_of_memory_is_an_error_and_the_source_is_untouched() {
    if alone("running_out_of_memory_is_an_error_and_the_source_is_untouched") {
        let model = (raw(&[4]), model());
        let before = values(&model.0);
        // Starts libtorch's threads while there is room for their stacks.
        drop(model.to_device(CpuN::<1>).unwrap());
        let limit = Some((status("VmSize") as u64 + 100) << 20);
        rustix::process::setrlimit(
            rustix::process::Resource::As,
            rustix::process::Rlimit { current: limit, maximum: limit },
        )
        .unwrap();

        let error = model.to_device(CpuN::<1>).unwrap_err();
        assert!(
            error.kind() == ErrorKind::OutOfMemory && error.to_string().contains("out of memory"),
            "{error}"
        );
        assert_eq!(values(&model.0), before);
    }
}
