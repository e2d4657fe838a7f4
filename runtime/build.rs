//! Compiles the C++ bridge, and makes libtorch findable for `cargo run` and `cargo test`.
//!
//! The check of libtorch's version is in the macro crate's build script, because this one starts
//! only after torch-sys has been built.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo:rerun-if-changed=bridge");
    println!("cargo:rustc-check-cfg=cfg(libtorch_cuda)");
    println!("cargo:rustc-check-cfg=cfg(optimized)");
    if env::var("OPT_LEVEL").is_ok_and(|level| level == "2" || level == "3") {
        println!("cargo:rustc-cfg=optimized");
    }
    // torch-sys names no folder in a documentation build.
    let Some(lib) = env::var_os("DEP_TCH_LIBTORCH_LIB").map(PathBuf::from) else {
        return Ok(());
    };
    if ["libtorch_cuda.so", "libtorch_hip.so"].iter().any(|name| lib.join(name).exists()) {
        println!("cargo:rustc-cfg=libtorch_cuda");
    }
    compile_bridge(&lib)?;
    #[cfg(unix)]
    expose_to_cargo(&lib)?;
    Ok(())
}

/// Follows the same settings as torch-sys, whose objects the bridge's are linked with.
fn compile_bridge(lib: &Path) -> Result<(), Box<dyn Error>> {
    let include = match setting("LIBTORCH_INCLUDE") {
        Some(root) => Path::new(&root).join("include"),
        None => lib.with_file_name("include"),
    };
    let mut sources = Vec::new();
    for entry in fs::read_dir("bridge")? {
        sources.push(entry?.path());
    }
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "cpp"));
    sources.sort();

    let mut build = cc::Build::new();
    if env::var_os("CARGO_FEATURE_DISTRIBUTED").is_some() {
        build.include("bridge/distributed").file("bridge/distributed/group.cpp");
    }
    if let Some(abi) = setting("LIBTORCH_CXX11_ABI") {
        build.define("_GLIBCXX_USE_CXX11_ABI", abi.as_str());
    }
    build
        .cpp(true)
        .std("c++20")
        .opt_level(2)
        .debug(false)
        // As libtorch itself is built. Its headers' assertions keep their accessors from being inlined.
        .define("NDEBUG", None)
        .warnings(false)
        .include(&include)
        .include(include.join("torch/csrc/api/include"))
        .files(sources)
        .try_compile("typetorch_bridge")?;
    Ok(())
}

/// Cargo puts a link-search folder on the loader's path only if it is inside the target folder.
#[cfg(unix)]
fn expose_to_cargo(lib: &Path) -> Result<(), Box<dyn Error>> {
    let link = Path::new(&env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?).join("libtorch");
    if link.is_symlink() {
        fs::remove_file(&link)?;
    }
    std::os::unix::fs::symlink(lib, &link)?;
    println!("cargo:rustc-link-search=native={}", link.display());
    Ok(())
}

fn setting(name: &str) -> Option<String> {
    println!("cargo:rerun-if-env-changed={name}");
    env::var(name).ok()
}
