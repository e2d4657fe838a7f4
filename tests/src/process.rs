//! For tests that need a process to themselves, or that measure it.

use std::process::Command;
use std::{env, fs, thread};

const ALONE: &str = "TYPETORCH_TEST_ALONE";

/// Whether this process was started by [`alone`].
pub fn is_alone() -> bool {
    env::var_os(ALONE).is_some()
}

/// Runs the calling test again in a new process, where alone `body` is called.
#[track_caller]
pub fn alone(body: impl FnOnce()) {
    alone_with(&[], body);
}

/// As [`alone`], with more environment variables. In the first process, returns the second's
/// standard error.
#[track_caller]
pub fn alone_with(variables: &[(&str, &str)], body: impl FnOnce()) -> Option<String> {
    if is_alone() {
        body();
        return None;
    }
    let output = Command::new(env::current_exe().expect("the test's program"))
        .args(["--exact", thread::current().name().expect("a test's thread"), "--nocapture"])
        .env(ALONE, "1")
        .envs(variables.iter().copied())
        .output()
        .expect("the test starts again");
    let [report, errors] = [output.stdout, output.stderr].map(String::from_utf8);
    let (report, errors) = (report.expect("text"), errors.expect("text"));
    assert!(output.status.success() && report.contains(" 1 passed"), "{}\n{errors}", output.status);
    Some(errors)
}

/// A figure of this process from Linux's `/proc/self/status`, such as `VmRSS`, in KiB.
pub fn status_kib(field: &str) -> i64 {
    let status = fs::read_to_string("/proc/self/status").expect("a Linux process");
    let line = status.lines().find(|line| line.starts_with(field)).expect("a known field");
    line.split_whitespace().nth(1).and_then(|number| number.parse().ok()).expect("a number")
}

/// The same in MiB.
pub fn status_mib(field: &str) -> i64 {
    status_kib(field) / 1024
}
