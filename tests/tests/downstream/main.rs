//! New crates outside the checkout, which have only `LIBTORCH` set.
//!
//! These build torch-sys again and use the registry, so only `make test-downstream` runs them.

use std::path::{Path, PathBuf};
use std::{fs, process::Command};

use tempfile::TempDir;
use typetorch::DeviceReport;
use typetorch_tests::commands::{NewCrate, checkout, fail, fresh, succeed};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn libtorch() -> PathBuf {
    DeviceReport::probe().folder.expect("libtorch is a shared library")
}

/// Cargo in `app`, with a target folder that all these crates share. Only one of them may be built
/// and run at a time, since their binaries have one name.
fn cargo(app: &NewCrate, arguments: &str) -> Command {
    let mut command = app.cargo(arguments);
    command.env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("downstream"));
    command.env("CARGO_PROFILE_DEV_DEBUG", "false").env("LIBTORCH", libtorch());
    command
}

fn run(app: &NewCrate) -> String {
    static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _turn = TURN.lock();
    succeed(&mut cargo(app, "run"))
}

/// The README's first Rust block, in a crate that knows typetorch as `name`.
fn readme_crate(name: &str, source: &str, rest: &str) -> NewCrate {
    let readme = fs::read_to_string(checkout().join("README.md")).unwrap();
    let block = readme.lines().skip_while(|line| line.trim_end() != "```rust").skip(1);
    let program = block.take_while(|line| !line.starts_with("```")).collect::<Vec<_>>().join("\n");
    assert!(program.contains("fn main"), "the README's first Rust block is a whole program");
    NewCrate::new(
        &format!("{name} = {{ package = \"typetorch\", {source} }}\n{rest}"),
        &program.replace("typetorch::", &format!("{name}::")),
    )
}

/// The README's program must run under either name of the dependency.
fn run_readme(source: &str, rest: &str) {
    let [plain, renamed] = ["typetorch", "tt"].map(|name| run(&readme_crate(name, source, rest)));
    assert_eq!(plain.lines().count(), renamed.lines().count());
}

/// It calls nothing of typetorch's own, which could keep the CUDA library linked by accident.
const PRINT_LIBRARIES: &str = r#"fn main() {
    assert_eq!(typetorch::tch::Tensor::from(1).int64_value(&[]), 1);
    print!("{}", std::fs::read_to_string("/proc/self/maps").unwrap());
}"#;

#[track_caller]
fn assert_cuda_is_loaded_if_built(libraries: &str) {
    assert!(libraries.contains("libtorch_cpu.so"));
    let built = libtorch().join("lib/libtorch_cuda.so").exists();
    assert_eq!(libraries.contains("libtorch_cuda.so"), built);
}

#[test]
fn a_new_crate_runs_with_cuda_loaded_and_no_flags_of_its_own() {
    assert_cuda_is_loaded_if_built(&run(&NewCrate::on_checkout(PRINT_LIBRARIES)));
}

#[test]
fn an_installed_binary_runs_outside_cargo_after_the_documented_step() {
    let app = NewCrate::on_checkout(PRINT_LIBRARIES);
    let rpath = format!("-C link-arg=-Wl,-rpath,{}/lib", libtorch().display());
    let mut install = cargo(&app, "install --debug --path . --root installed");
    // Other flags mean other builds, which would displace those of the shared folder.
    install.env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("installed"));
    succeed(install.env("RUSTFLAGS", rpath));
    assert_cuda_is_loaded_if_built(&succeed(&mut fresh(app.path("installed/bin/app"))));
}

#[test]
fn the_line_in_the_version_error_pins_the_right_tch() {
    let app = NewCrate::on_checkout("fn main() {}");
    let old = app.mock_libtorch(2, 11);
    let check = || {
        let mut command = app.cargo("check --package typetorch-macros");
        command.env("LIBTORCH", &old);
        command
    };
    let errors = fail(&mut check());
    let (line, _) = errors.split_once("Run `cargo ").unwrap().1.split_once('`').unwrap();
    succeed(&mut app.cargo(line));
    assert!(succeed(&mut app.cargo("pkgid torch-sys")).contains("@0.24."));
    succeed(&mut check());
}

#[test]
fn the_readme_runs_from_the_packages() {
    let folder = TempDir::new().unwrap();
    let mut package = fresh(env!("CARGO"));
    // The runs below are the verification.
    package.args("package --allow-dirty --no-verify -p typetorch-macros -p typetorch".split(' '));
    succeed(package.arg("--target-dir").arg(folder.path()).current_dir(checkout()));

    let mut patches = String::from("[patch.crates-io]\n");
    for name in ["typetorch", "typetorch-macros"] {
        let archive = format!("package/{name}-{VERSION}.crate");
        succeed(fresh("tar").args(["-xzf", &archive]).current_dir(folder.path()));
        let unpacked = folder.path().join(format!("{name}-{VERSION}"));
        assert!(unpacked.join("LICENSE-MIT").exists() && unpacked.join("LICENSE-APACHE").exists());
        patches += &format!("{name} = {{ path = {unpacked:?} }}\n");
    }
    run_readme(&format!("version = \"{VERSION}\""), &patches);
}

#[test]
fn the_readme_runs_from_a_git_url() {
    // A repository of the working tree as it stands, committed or not.
    let repository = TempDir::new().unwrap();
    succeed(fresh("git").args(["init", "--bare"]).arg(repository.path()));
    for arguments in ["add --all", "-c user.name=test -c user.email=test commit --message=test"] {
        let mut git = fresh("git");
        git.env("GIT_DIR", repository.path()).env("GIT_WORK_TREE", checkout());
        succeed(git.args(arguments.split(' ')).current_dir(checkout()));
    }
    run_readme(&format!("git = \"file://{}\"", repository.path().display()), "");
}

#[test]
fn the_documentation_builds_without_libtorch_or_warnings() {
    let dependency = format!("path = {:?}, features = [\"doc-only\"]", checkout().join("runtime"));
    let app = NewCrate::new(&format!("typetorch = {{ {dependency} }}"), "fn main() {}");
    let mut doc = cargo(&app, "doc --no-deps --package typetorch");
    succeed(doc.env_remove("LIBTORCH").env("RUSTDOCFLAGS", "--deny warnings"));
}
