//! What moves take from the system, and give back. Each test has a process to itself.
#![cfg(target_os = "linux")]

use std::time::Duration;

use typetorch::ErrorKind;
use typetorch::optim::AdamW;
use typetorch::prelude::*;
use typetorch_tests::process::{alone, status_mib};

use crate::models::{Head, raw, values};

/// 64 tensors of 3 MiB and 2,000 small ones: 200 MiB.
fn model() -> Vec<tch::Tensor> {
    let sizes = [786_432; 64].into_iter().chain([1024; 2000]);
    sizes.map(|size| tch::Tensor::ones([size], tch::kind::FLOAT_CPU)).collect()
}

/// The MiB that the process has, and that the system cannot take from it.
fn held() -> i64 {
    let all = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let field = |name| {
        all.split(name).nth(1).unwrap().split_whitespace().next().unwrap().parse::<i64>().unwrap()
    };
    (field("Rss:") - field("LazyFree:")) / 1024
}

/// Whether `holds` comes to be true within a minute.
fn soon(holds: impl Fn() -> bool) -> bool {
    (0..3000).any(|_| {
        holds() || {
            std::thread::sleep(Duration::from_millis(20));
            false
        }
    })
}

#[test]
fn a_dropped_results_memory_is_offered_to_the_system_reused_and_given_back() {
    alone(|| {
        let model = model();
        let before = held();
        drop(model.to_device(CpuN::<1>).unwrap());
        assert!(
            held() - before < 40 && status_mib("VmRSS") - before > 190,
            "{} MiB",
            held() - before
        );
        for sign in [-1, 1, -1] {
            let changed =
                Vec::from_iter(model.iter().map(|tensor| tensor.shallow_clone().fill_(sign)));
            assert!(
                changed
                    .to_device(CpuN::<1>)
                    .unwrap()
                    .iter()
                    .all(|copy| copy.max().int64_value(&[]) == sign)
            );
        }
        assert!(status_mib("VmHWM") - before < 200 + 24, "{} MiB", status_mib("VmHWM") - before);
        typetorch::empty_cache().unwrap();
        assert!(status_mib("VmRSS") - before < 16, "{} MiB", status_mib("VmRSS") - before);

        // Results that grow do not add up, and a small loop keeps no large result's memory.
        for mib in [100, 110, 120, 130] {
            drop(
                [tch::Tensor::ones([mib << 18], tch::kind::FLOAT_CPU)]
                    .to_device(CpuN::<1>)
                    .unwrap(),
            );
        }
        assert!(status_mib("VmRSS") - before < 130 + 24, "{} MiB", status_mib("VmRSS") - before);
        assert!(soon(|| ToDevice::to_device(&model[0], CpuN::<1>).is_ok()
            && status_mib("VmRSS") - before < 24));
    });
}

#[test]
fn a_move_takes_its_result_and_a_surviving_leaf_pins_little() {
    alone(|| {
        let model = model();
        let before = status_mib("VmRSS");
        let mut survivors = Vec::new();
        for round in 0..6 {
            let mut moved = model.to_device(CpuN::<1>).unwrap();
            assert!(status_mib("VmRSS") - before >= 190);
            survivors.push(moved.swap_remove(60 + round));
        }
        assert!(
            status_mib("VmHWM") - before < 200 + 64,
            "{} MiB at the peak",
            status_mib("VmHWM") - before
        );
        assert!(soon(|| held() - before < 6 * 8), "{} MiB kept", held() - before);
        assert!(survivors.iter().all(|survivor| survivor.eq(1).all().is_nonzero()));
    });
}

#[test]
#[cfg(target_env = "gnu")]
fn thousands_of_moves_and_training_steps_leak_nothing() {
    alone(|| {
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
            // SAFETY: it only reads the allocator's totals.
            let allocated = unsafe { libc::mallinfo2() }.uordblks as i64 / 1024;
            (allocated, typetorch_tests::process::status_kib("RssAnon"))
        };
        // The smallest allocation that `malloc` makes, once in each round, would come to 125 KiB.
        let (warm, later) = (soak(500), soak(4000));
        assert!(later.0 - warm.0 < 64, "{} KiB more allocated", later.0 - warm.0);
        // Resident memory also grows, by about 100 KiB in all, as the threads' caches of free blocks fill.
        assert!(later.1 - warm.1 < 1024, "{} KiB more resident", later.1 - warm.1);
    });
}

#[test]
fn running_out_of_memory_is_an_error_and_the_source_is_untouched() {
    alone(|| {
        let model = (raw(&[4]), model());
        let before = values(&model.0);
        // Starts libtorch's threads while there is room for their stacks.
        drop(model.to_device(CpuN::<1>).unwrap());
        typetorch::empty_cache().unwrap();
        let limit = Some((status_mib("VmSize") as u64 + 100) << 20);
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
        // Under a limit, what is dropped must be there for libtorch's own allocations.
        drop(
            Vec::from_iter(model.1[..25].iter().map(tch::Tensor::shallow_clone))
                .to_device(CpuN::<1>)
                .unwrap(),
        );
        assert!(tch::Tensor::f_empty([75 << 18], tch::kind::FLOAT_CPU).is_ok());
    });
}

fn mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

#[test]
fn what_survives_of_many_batches_keeps_about_its_own_bytes() {
    alone(|| {
        // Two large tensors with the targets, and many small ones with them.
        for (parts, elements) in [(2, 200_000), (100, 4000)] {
            let (before, mapped) = (status_mib("VmRSS"), mappings());
            let ones = |elements| tch::Tensor::ones([elements], tch::kind::FLOAT_CPU);
            let batch = move |_| (Vec::from_iter((0..parts).map(|_| ones(elements))), ones(32));
            let batches = (0..1000).map(batch).prefetch_to(CpuN::<1>);
            let targets: Vec<_> = batches.map(|batch| batch.unwrap().1).collect();
            let kept = status_mib("VmRSS") - before;
            // Of 1,600 MiB: the reused mappings, the heap's growth between trims, and the batches under way.
            assert!(
                kept < 32 + 32 + 16 && mappings() < mapped + 100,
                "{kept} MiB in {} mappings",
                mappings()
            );
            assert!(targets.iter().all(|targets| targets.equal(&ones(32))));
        }
    });
}

#[test]
fn windows_of_a_column_move_in_about_the_columns_memory() {
    alone(|| {
        let table = tch::Tensor::arange(30 << 18, tch::kind::FLOAT_CPU).view([-1, 8]);
        let column = table.select(1, 3);
        let (model, before) = ((column.unfold(0, 512, 1), column), status_mib("VmHWM"));
        let (windows, mut column) = model.to_device(CpuN::<1>).unwrap();
        assert!(status_mib("VmHWM") - before < 150, "{} MiB", status_mib("VmHWM") - before);
        assert!(column.equal(&model.1) && windows.get(70_000).equal(&model.0.get(70_000)));
        drop(column.zero_());
        assert!(!windows.get(-1).any().is_nonzero());
    });
}
