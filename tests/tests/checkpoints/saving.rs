//! A save replaces its file whole or not at all.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{thread, time::Duration};

use typetorch::prelude::*;
use typetorch_tests::commands::succeed;

use crate::support::*;

/// 12 MiB of `value`.
fn filled(value: i64) -> [tch::Tensor; 3] {
    [0; 3].map(|_| tch::Tensor::full([1 << 20], value, tch::kind::FLOAT_CPU))
}

/// The one value in a file of [`filled`].
#[track_caller]
fn value_in(path: &Path) -> i64 {
    let mut model = filled(-1);
    model.load(path).unwrap();
    let all = tch::Tensor::cat(&model, 0);
    assert!(all.min().equal(&all.max()));
    all.int64_value(&[0])
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn a_kill_leaves_a_whole_checkpoint_and_the_next_save_tidies_up() {
    if let Some(path) = child_path() {
        return (1..10_000).for_each(|value| filled(value).save(&path).unwrap());
    }
    let folder = Folder::new();
    let path = folder.save(&filled(0));
    for delay in [0, 3, 20] {
        let mut saver = child(&path, "").stdout(Stdio::null()).spawn().unwrap();
        let is_writing = |name: &String| {
            name.ends_with(".partial")
                && fs::metadata(folder.join(name)).is_ok_and(|file| file.len() > 0)
        };
        while !folder.names().iter().any(is_writing) {
            assert!(saver.try_wait().unwrap().is_none());
            thread::sleep(Duration::from_millis(1));
        }
        thread::sleep(Duration::from_millis(delay));
        saver.kill().unwrap();
        saver.wait().unwrap();
        assert!(value_in(&path) >= 0);
        folder.save(&filled(0));
        assert!(!folder.names().iter().any(is_writing));
    }
}

#[test]
fn a_write_that_runs_out_of_room_leaves_the_old_checkpoint_and_no_litter() {
    if let Some(path) = child_path() {
        return says(filled(2).save(path).unwrap_err(), "File too large");
    }
    let folder = Folder::new();
    let path = folder.save(&filled(1));
    says(succeed(&mut child(&path, "trap '' XFSZ; ulimit -f 4096;")), "1 passed");
    assert_eq!((value_in(&path), folder.names().len()), (1, 1));
}

#[test]
fn saves_and_loads_at_the_same_time_see_only_whole_checkpoints() {
    let folder = Folder::new();
    let path = &folder.save(&filled(0));
    thread::scope(|scope| {
        for value in 1..3 {
            scope.spawn(move || (0..3).for_each(|_| filled(value).save(path).unwrap()));
        }
        assert!((0..6).all(|_| (0..3).contains(&value_in(path))));
    });
    assert_eq!(folder.names(), ["model.safetensors"]);
}

#[test]
fn saving_over_the_file_that_a_model_came_from_is_safe() {
    let (folder, source) = (Folder::new(), net());
    let path = folder.save(&source);
    let model = Checkpoint::open(&path).unwrap().build(net).unwrap();
    model.save(&path).unwrap();
    let earlier = Checkpoint::open(&path).unwrap();
    net().save(&path).unwrap();
    assert_eq!(
        [state(&model), state(&earlier.build(net).unwrap())],
        [state(&source), state(&source)]
    );
}

#[test]
fn a_new_file_has_the_usual_permissions_and_a_replaced_one_keeps_its_own() {
    let folder = Folder::new();
    let path = folder.save(&net());
    assert_eq!(mode(&path), mode(&folder.write("usual", "")));
    for own in [0o600, 0o666] {
        fs::set_permissions(&path, Permissions::from_mode(own)).unwrap();
        assert_eq!(mode(&folder.save(&net())), own);
    }
    fs::set_permissions(&path, Permissions::from_mode(0o444)).unwrap();
    says(net().save(&path).unwrap_err(), "read-only");
}

#[test]
fn a_symlink_stays_and_its_target_is_written() {
    let folder = Folder::new();
    fs::create_dir(folder.join("runs")).unwrap();
    symlink("runs/7", folder.join("latest")).unwrap();
    for source in [net(), net()] {
        source.save(folder.join("latest")).unwrap();
        assert!(folder.join("latest").is_symlink());
        assert_eq!(
            state(&Checkpoint::open(folder.join("runs/7")).unwrap().build(net).unwrap()),
            state(&source)
        );
    }
}

#[test]
fn a_path_that_can_hold_no_checkpoint_is_named_and_left_alone() {
    let folder = Folder::new();
    symlink("loop", folder.join("loop")).unwrap();
    succeed(Command::new("mkfifo").arg(folder.join("pipe")));
    let cases = [
        ("", "is a folder"),
        ("absent/x", "absent: No such file"),
        ("loop", "loop"),
        ("pipe", "not a regular"),
    ];
    for (name, cause) in cases {
        says(net().save(folder.join(name)).unwrap_err(), cause);
    }
    assert_eq!(folder.names(), ["loop", "pipe"]);
}

#[test]
fn a_bare_name_and_the_longest_name_work() {
    let names = ["model.safetensors".to_owned(), "é".repeat(127)];
    if child_path().is_some() {
        return names.iter().for_each(|name| net().save(name).unwrap());
    }
    let folder = Folder::new();
    succeed(child(folder.path(), "").current_dir(folder.path()));
    assert_eq!(folder.names(), names);
}

#[test]
#[cfg(target_os = "linux")]
fn a_save_with_no_address_space_left_is_an_error() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    use typetorch_tests::process::{alone, status_kib};

    alone(|| {
        let (folder, model) = (Folder::new(), net());
        let (path, unlimited) = (folder.join("model.safetensors"), getrlimit(Resource::As));
        let mut saved = Vec::with_capacity(64);
        for spare in (0..64).map(|quarters| quarters << 18) {
            let current = Some(status_kib("VmSize") as u64 * 1024 + spare);
            setrlimit(Resource::As, Rlimit { current, ..unlimited }).unwrap();
            saved.push(model.save(&path).map_err(|error| error.kind()));
            setrlimit(Resource::As, unlimited).unwrap();
        }
        saved.dedup();
        assert_eq!(saved, [Err(typetorch::ErrorKind::OutOfMemory), Ok(())]);
        assert_eq!(folder.names(), ["model.safetensors"]);
    });
}
