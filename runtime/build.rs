//! Compiles the C++ bridge and makes libtorch findable for `cargo run`.

use std::{env, fs, path::PathBuf};

fn main() {
    println!("cargo:rerun-if-changed=bridge");
    // torch-sys names no folder in a documentation build.
    let Some(lib) = env::var_os("DEP_TCH_LIBTORCH_LIB").map(PathBuf::from) else {
        return;
    };
    let include = lib.with_file_name("include");
    let sources = fs::read_dir("bridge").unwrap().map(|entry| entry.unwrap().path());
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .opt_level(2)
        .debug(false)
        .warnings(false)
        .flag_if_supported("-fopenmp")
        .include(&include)
        .include(include.join("torch/csrc/api/include"))
        .files(sources.filter(|path| path.extension().is_some_and(|e| e == "cpp")))
        .compile("typetorch_bridge");

    let link = PathBuf::from(env::var_os("OUT_DIR").unwrap()).join("libtorch");
    let _ = fs::remove_file(&link);
    std::os::unix::fs::symlink(&lib, &link).unwrap();
    println!("cargo:rustc-link-search=native={}", link.display());
}
