//! Selection is global to a process, so each case runs in one of its own.

use std::thread;

use typetorch::prelude::*;
use typetorch::{Backend, ErrorKind, prefer_device, reset_device_selection, try_select_device};
use typetorch_tests::{process::alone_with, skip};

/// Runs `case` in a new process that sees no CUDA card, and checks its standard error.
fn alone(setting: &str, case: fn(), check: impl FnOnce(&str)) {
    if tch::utils::has_mps() {
        return skip("a selection with no GPU: an MPS device cannot be hidden");
    }
    let variables = [("TYPETORCH_DEVICE", setting), ("CUDA_VISIBLE_DEVICES", "")];
    if let Some(errors) = alone_with(&variables, case) {
        check(&errors);
    }
}

fn select_the_cpu_from_many_threads() {
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(select_device(), AnyDevice::Cpu(0)));
        }
    });
    reset_device_selection();
    assert_eq!(select_device(), AnyDevice::Cpu(0));
}

#[test]
fn with_no_gpu_selection_gives_the_cpu_and_warns_once_without_a_logger() {
    alone("", select_the_cpu_from_many_threads, |errors| {
        assert_eq!(errors.matches("typetorch: warning: no GPU is usable").count(), 1, "{errors}");
        assert_eq!(errors.contains("CUDA_VISIBLE_DEVICES"), Backend::Cuda.status().is_loaded());
    });
}

#[test]
fn an_unknown_preference_warns_once_with_the_remedy() {
    alone("banana", select_the_cpu_from_many_threads, |errors| {
        assert_eq!(errors.matches("\"banana\" is not a back end: write").count(), 1, "{errors}");
    });
}

#[test]
fn with_no_gpu_forced_selection_fails() {
    let case = || {
        assert_eq!(try_select_device().unwrap_err().kind(), ErrorKind::Unavailable);
        prefer_device(Cuda::<1>).unwrap();
        assert!(try_select_device().unwrap_err().to_string().contains("`cuda:1` is unusable"));
        prefer_device(Backend::Cpu).unwrap();
        assert_eq!(try_select_device(), Ok(AnyDevice::Cpu(0)));
    };
    alone("", case, |errors| assert!(!errors.contains("typetorch: warning"), "{errors}"));
}

#[test]
fn code_overrides_the_variable_until_a_reset_and_asking_for_the_cpu_is_silent() {
    let case = || {
        assert_eq!(select_device(), AnyDevice::Cpu(2));
        prefer_device("cpu:1").unwrap();
        assert!(prefer_device("mps:1").is_err());
        assert_eq!(select_device(), AnyDevice::Cpu(1));
        reset_device_selection();
        assert_eq!(select_device(), AnyDevice::Cpu(2));
    };
    alone(" CPU:2 ", case, |errors| assert!(!errors.contains("typetorch: warning"), "{errors}"));
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        eprintln!("{} {}", record.level(), record.args());
    }

    fn flush(&self) {}
}

#[test]
fn the_choice_is_cached_until_a_reset_and_a_logger_hears_of_each_back_end() {
    let case = || {
        log::set_logger(&Logger).unwrap();
        log::set_max_level(log::LevelFilter::Debug);
        select_the_cpu_from_many_threads();
    };
    alone("", case, |errors| {
        for backend in &Backend::ALL[1..] {
            let line = format!("DEBUG {backend}: passed over, because");
            assert_eq!(errors.matches(&line).count(), 2, "{errors}");
        }
        assert_eq!(errors.matches("no GPU is usable").count(), 1, "{errors}");
        assert!(errors.contains("WARN no GPU is usable"), "{errors}");
    });
}

#[test]
fn each_device_present_is_selected_when_preferred() {
    for device in typetorch_tests::devices() {
        prefer_device(device).unwrap();
        assert_eq!(try_select_device(), Ok(device));
    }
}
