//! Refuses a libtorch that does not match tch, with the command that fixes it.
//!
//! torch-sys skips its own check for a PyTorch wheel, and then fails with pages of C++ errors. The
//! check is here because this script need not wait for torch-sys, as the runtime crate's must.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, ffi::OsString, fs};

/// Each release of tch, and the release of libtorch that its bindings were generated from.
const PAIRS: [(&str, &str); 5] =
    [("0.24", "2.11"), ("0.25", "2.12"), ("0.26", "2.13"), ("0.27", "2.15"), ("0.28", "2.16")];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if !cfg!(feature = "doc-only")
        && setting("LIBTORCH_BYPASS_VERSION_CHECK").is_none()
        && let Some(message) = mismatch()
    {
        println!("cargo::error={message}");
    }
}

/// `None` also where a version cannot be learnt, which leaves the verdict to torch-sys.
fn mismatch() -> Option<String> {
    let folder = libtorch_folder()?;
    let found = libtorch_version(&folder)?;
    // Cargo tells a build script nothing about other packages, so this reads the lock files above
    // the target folder and above the folder that cargo was run in. One is the build's own.
    let locked: Vec<_> = ["OUT_DIR", "PWD"].into_iter().filter_map(locked_pair).collect();
    if locked.iter().any(|pair| pair.1 == found) {
        return None;
    }
    let (tch, needed) = locked.first()?;
    let other_way = format!("set LIBTORCH to libtorch {needed}");
    let remedy = match PAIRS.iter().find(|pair| pair.1 == found) {
        Some((fitting, _)) => {
            format!("Run `cargo update tch --precise {fitting}.0`, or {other_way}")
        }
        None => format!("No tch that typetorch supports fits it, so {other_way}"),
    };
    let folder = folder.display();
    Some(format!("tch {tch} needs libtorch {needed}, but {folder} is libtorch {found}. {remedy}."))
}

/// Looks where torch-sys does, in the same order.
fn libtorch_folder() -> Option<PathBuf> {
    if setting("LIBTORCH_USE_PYTORCH").is_none() {
        return setting("LIBTORCH_INCLUDE").or_else(|| setting("LIBTORCH")).map(PathBuf::from);
    }
    let script = "import importlib.util as u; print(u.find_spec('torch').origin)";
    let output = Command::new("python3").args(["-c", script]).output().ok()?;
    Some(Path::new(str::from_utf8(&output.stdout).ok()?.trim()).parent()?.to_owned())
}

/// The major and minor version. Older releases define them in the second header.
fn libtorch_version(folder: &Path) -> Option<String> {
    ["headeronly/version.h", "csrc/api/include/torch/version.h"].iter().find_map(|header| {
        let text = read(&folder.join("include/torch").join(header))?;
        let number = |part: &str| {
            let define = format!("#define TORCH_VERSION_{part} ");
            text.lines().find_map(|line| line.strip_prefix(&define)).map(str::trim)
        };
        Some(format!("{}.{}", number("MAJOR")?, number("MINOR")?))
    })
}

/// The pair for the tch in the nearest lock file above the folder that `variable` names.
fn locked_pair(variable: &str) -> Option<(&'static str, &'static str)> {
    let lock = Path::new(&env::var_os(variable)?)
        .ancestors()
        .filter_map(|folder| read(&folder.join("Cargo.lock")))
        .find(|lock| lock.contains("name = \"typetorch\""))?;
    let version = lock.lines().skip_while(|line| *line != "name = \"tch\"").nth(1)?;
    PAIRS.into_iter().find(|(tch, _)| version.starts_with(&format!("version = \"{tch}.")))
}

fn read(file: &Path) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    println!("cargo::rerun-if-changed={}", file.display());
    Some(text)
}

fn setting(name: &str) -> Option<OsString> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name)
}
