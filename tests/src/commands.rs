//! Running cargo, the scripts and other programs as a user would.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::{env, fs};

use tempfile::TempDir;

/// The root of the checkout.
pub fn checkout() -> &'static Path {
    // Read at run time, since a bundled test runs elsewhere than it was built.
    static PACKAGE: LazyLock<PathBuf> = LazyLock::new(|| {
        env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into()).into()
    });
    PACKAGE.parent().expect("the package is in a workspace")
}

/// A command that inherits nothing of what cargo and make set up for these tests.
pub fn fresh(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    let ours = ["LIBTORCH", "TYPETORCH_", "LD_LIBRARY_PATH", "DYLD_", "CARGO_TARGET_DIR", "PWD"];
    for (name, _) in env::vars_os() {
        if ours.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

/// The standard output of a command that must succeed.
#[track_caller]
pub fn succeed(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().expect("the program starts");
    assert!(status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&stderr));
    String::from_utf8_lossy_owned(stdout)
}

/// The standard error of a command that must fail.
#[track_caller]
pub fn fail(command: &mut Command) -> String {
    let output = command.output().expect("the program starts");
    assert!(!output.status.success(), "{command:?} succeeded");
    String::from_utf8_lossy_owned(output.stderr)
}

/// A binary crate called `app`, outside the checkout.
pub struct NewCrate(TempDir);

impl NewCrate {
    /// `dependencies` is the rest of the manifest after `[dependencies]`.
    pub fn new(dependencies: &str, main: &str) -> Self {
        let folder = TempDir::new().expect("a temporary folder");
        let package = "[package]\nname = \"app\"\nversion = \"0.1.0\"\nedition = \"2024\"";
        let manifest = format!("{package}\n[dependencies]\n{dependencies}\n");
        fs::write(folder.path().join("Cargo.toml"), manifest).expect("a manifest");
        fs::create_dir(folder.path().join("src")).expect("a source folder");
        fs::write(folder.path().join("src/main.rs"), main).expect("a main file");
        Self(folder)
    }

    /// One that depends on the checkout by its path.
    pub fn on_checkout(main: &str) -> Self {
        Self::new(&format!("typetorch = {{ path = {:?} }}", checkout().join("runtime")), main)
    }

    /// A place inside the crate.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Cargo, in the crate, with `arguments` split at spaces.
    pub fn cargo(&self, arguments: &str) -> Command {
        let mut command = fresh(env!("CARGO"));
        command.args(arguments.split(' ')).current_dir(self.0.path()).env("PWD", self.0.path());
        command
    }

    /// A folder that holds nothing of libtorch `major.minor` but its version.
    pub fn mock_libtorch(&self, major: u32, minor: u32) -> PathBuf {
        let folder = self.path(&format!("libtorch-{major}-{minor}"));
        let headers = folder.join("include/torch/headeronly");
        fs::create_dir_all(&headers).expect("a header folder");
        let text =
            format!("#define TORCH_VERSION_MAJOR {major}\n#define TORCH_VERSION_MINOR {minor}\n");
        fs::write(headers.join("version.h"), text).expect("a header");
        folder
    }
}
