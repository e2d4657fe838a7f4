//! The back ends, the report and the way into typed code.

use std::any::type_name_of_val;

use typetorch::prelude::*;
use typetorch::{Backend, Cause, DeviceReport};

#[test]
fn the_cuda_library_is_loaded_wherever_libtorch_has_one() {
    let folder = DeviceReport::probe().folder.unwrap();
    assert_eq!(Backend::Cuda.status().is_loaded(), folder.join("lib/libtorch_cuda.so").exists());
}

#[test]
fn the_report_agrees_with_libtorch() {
    let report = DeviceReport::probe();
    let text = report.to_string();
    assert!(text.starts_with(&format!("libtorch {} in /", report.version)), "{text}");
    for backend in Backend::ALL {
        assert!(text.contains(&format!("\n{backend} ")), "{text}");
    }
    assert!(Backend::Cpu.status().is_functional());
    assert_eq!(Backend::Mps.status().is_functional(), tch::utils::has_mps());
    assert_eq!(Backend::Xla.status().cause(), Some(Cause::Unaddressable));

    let cards = tch::Cuda::device_count() as usize;
    assert_eq!(AnyDevice::Cuda(0).backend().status().device_count(), cards);
    assert_eq!(report.gpus.len(), cards + usize::from(tch::utils::has_mps()));
    for (_, memory) in report.gpus {
        let memory = memory.unwrap();
        assert!(0 < memory.free && memory.free <= memory.total, "{memory}");
    }
}

#[test]
fn a_missing_card_is_refused_with_the_cause() {
    let missing = AnyDevice::Cuda(tch::Cuda::device_count() as usize);
    let error = missing.memory().unwrap_err().to_string();
    assert!(error.starts_with(&format!("{missing} is not available")), "{error}");
    assert!(error.contains(&missing.backend().status().to_string()), "{error}");
}

#[test]
fn a_run_time_choice_reaches_typed_code_on_that_very_device() {
    for (device, name) in [
        (AnyDevice::Cpu(0), "CpuN<0>"),
        (AnyDevice::Cpu(1), "CpuN<1>"),
        (AnyDevice::Cuda(1), "Cuda<1>"),
        (AnyDevice::Mps, "Mps"),
        (AnyDevice::Cuda(9), "AnyDevice"),
    ] {
        let (value, found) =
            with_device!(device, |typed| (typed.to_any(), type_name_of_val(&typed)));
        assert_eq!(value, device);
        assert!(found.ends_with(name), "{found}");
    }
    let error = with_device!(AnyDevice::Cuda(3), [Cpu, Cuda<0>], |_| ()).unwrap_err();
    assert!(error.to_string().contains("compiled for cpu, cuda:0, not for cuda:3"), "{error}");
}
