//! `scripts/libtorch` and `scripts/configure`, against an index of empty wheels.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, thread};

use tempfile::TempDir;
use typetorch_tests::commands::{checkout, fail, fresh, succeed};

const WRITE_WHEELS: &str = r#"
import zipfile
for name, version in ("torch", "2.16.0"), ("numpy", "1.0"), ("safetensors", "1.0"):
    with zipfile.ZipFile(f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{name}/__init__.py", "")
        wheel.writestr(f"{name}/lib/empty", "")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
"#;

/// A copy of the scripts, an empty cache and the wheels, under a path with a space in it.
struct Machine(TempDir);

impl Machine {
    fn new() -> Self {
        let root = TempDir::with_prefix("new user").unwrap();
        succeed(fresh("cp").arg("-R").arg(checkout().join("scripts")).arg(root.path()));
        succeed(fresh("python3").args(["-c", WRITE_WHEELS]).current_dir(root.path()));
        Self(root)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn script(&self, name: &str) -> Command {
        let mut command = fresh(self.path("scripts").join(name));
        command.env("XDG_CACHE_HOME", self.path("cache")).env("CARGO_HOME", self.path("cargo"));
        // pip splits this setting at spaces.
        command.env("PIP_NO_INDEX", "1").env("PIP_FIND_LINKS", ".").current_dir(self.0.path());
        command
    }
}

#[test]
fn two_runs_at_once_replace_an_interrupted_install_and_print_only_its_folder() {
    let machine = Machine::new();
    let venv = machine.path("cache/typetorch/torch-2.16.0");
    fs::create_dir_all(venv.join("lib/python3.0/site-packages/torch")).unwrap();

    let run = || succeed(&mut machine.script("libtorch"));
    let (first, second) = thread::scope(|scope| {
        let first = scope.spawn(run);
        let second = run();
        (first.join().unwrap(), second)
    });
    assert_eq!(first, second);
    let folder = Path::new(first.strip_suffix('\n').unwrap());
    assert!(folder.starts_with(&venv) && folder.join("__init__.py").exists(), "{first}");
    succeed(fresh(venv.join("bin/python")).args(["-c", "import torch"]));

    let again = machine.script("libtorch").arg(" 2.16 ").output().unwrap();
    assert_eq!((again.stdout, again.stderr), (first.clone().into_bytes(), vec![]));

    let config = machine.path(".cargo/config.toml");
    fs::create_dir(machine.path(".cargo")).unwrap();
    fs::write(&config, "[env]\r\nTYPETORCH_DEVICE = \"cpu\"\r\n[build]\r\njobs = 1").unwrap();
    succeed(&mut machine.script("configure"));
    succeed(&mut machine.script("configure"));
    let config = fs::read_to_string(config).unwrap();
    assert_eq!(config.matches(&format!("LIBTORCH = {folder:?}")).count(), 1, "{config}");
    assert!(config.ends_with("TYPETORCH_DEVICE = \"cpu\"\n[build]\njobs = 1\n"), "{config}");
}

#[test]
fn a_users_libtorch_wins_and_nothing_is_installed() {
    let machine = Machine::new();
    let own = machine.path("own/torch");
    fs::create_dir_all(own.join("lib")).unwrap();
    fs::write(own.join("__init__.py"), "").unwrap();
    let expected = format!("{}\n", own.display());

    assert_eq!(succeed(machine.script("libtorch").env("LIBTORCH", &own)), expected);
    let mut from_python = machine.script("libtorch");
    from_python.env("LIBTORCH_USE_PYTORCH", "1").env("PYTHONPATH", machine.path("own"));
    assert_eq!(succeed(&mut from_python), expected);
    assert!(!machine.path("cache").exists());
}

#[test]
fn bad_input_is_named() {
    let machine = Machine::new();
    let errors = fail(machine.script("libtorch").arg("latest"));
    assert!(errors.contains("'latest' is not a PyTorch version"), "{errors}");
    let errors = fail(machine.script("libtorch").env("LIBTORCH", machine.path("nowhere")));
    assert!(errors.contains("nowhere") && errors.contains("LIBTORCH"), "{errors}");
}
