//! Real ranks on loopback. A test starts copies of this program, which run its other half.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, net::TcpListener};

use tempfile::NamedTempFile;
use typetorch::{AnyDevice, World};

use crate::commands::succeed;

const FOLDER: &str = "TYPETORCH_TEST_RANK_FOLDER";

/// In a rank, the folder that it shares with the test.
pub fn rank_folder() -> Option<PathBuf> {
    env::var_os(FOLDER).map(PathBuf::from)
}

/// A process that is ended when this is dropped. Its messages go to a file: a pipe that nobody reads
/// yet would fill and stop it, and the ranks that wait for it.
pub struct Running {
    child: Child,
    messages: NamedTempFile,
}

impl Running {
    fn start(command: &mut Command) -> Self {
        let messages = NamedTempFile::new().unwrap();
        let file: File = messages.reopen().unwrap();
        Self { child: command.stdout(Stdio::null()).stderr(file).spawn().unwrap(), messages }
    }

    /// Waits for it.
    #[track_caller]
    pub fn assert_passes(self) {
        self.messages();
    }

    /// What it wrote to standard error. It must pass.
    #[track_caller]
    pub fn messages(mut self) -> String {
        let passed = self.child.wait().unwrap().success();
        let messages = String::from_utf8_lossy_owned(fs::read(&self.messages).unwrap());
        assert!(passed, "{messages}");
        messages
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

fn free_port() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string()
}

/// Makes `command` run the current test in a rank.
pub fn as_rank<'a>(command: &'a mut Command, folder: &Path) -> &'a mut Command {
    let test = std::thread::current().name().unwrap().to_owned();
    command
        .args(["--exact", &test, "--nocapture"])
        .env(FOLDER, folder)
        .env("GLOO_SOCKET_IFNAME", "lo")
}

/// A launcher that runs the current test in its ranks.
fn agent(folder: &Path, options: &[&str]) -> Command {
    let python =
        env::var_os("TYPETORCH_PYTHON").expect("TYPETORCH_PYTHON is unset: run `make test` once");
    let mut command = Command::new(python);
    command.args(["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]).args(options);
    as_rank(command.arg("--no-python").arg(env::current_exe().unwrap()), folder);
    command
}

/// Runs two ranks under one launcher.
pub fn torchrun(folder: &Path, restarts: u32) {
    let (port, restarts) =
        (format!("--master-port={}", free_port()), format!("--max-restarts={restarts}"));
    succeed(&mut agent(
        folder,
        &["--nproc-per-node=2", "--master-addr=127.0.0.1", &port, &restarts],
    ));
}

/// Runs two ranks under a launcher each, as on two machines.
pub fn two_launchers(folder: &Path) {
    let endpoint = format!("--rdzv-endpoint=127.0.0.1:{}", free_port());
    let options =
        ["--nnodes=2", "--nproc-per-node=1", "--max-restarts=3", "--rdzv-backend=c10d", &endpoint];
    let start = |host: &str| {
        let options = [&options[..], &[host]].concat();
        Running::start(&mut agent(folder, &options))
    };
    ["--rdzv-conf=is_host=1", "--rdzv-conf=is_host=0"]
        .map(start)
        .into_iter()
        .for_each(Running::assert_passes);
}

/// Starts ranks with no launcher, which would end one as soon as another died. Each `machine` of them is
/// told that it shares one.
pub fn by_hand_with(
    folder: &Path,
    size: usize,
    machine: usize,
    variables: &[(&str, &str)],
) -> Vec<Running> {
    let port = free_port();
    let start = |rank: usize| {
        let mut command = Command::new(env::current_exe().unwrap());
        let numbers =
            [("RANK", rank), ("LOCAL_RANK", rank % machine), ("LOCAL_WORLD_SIZE", machine)];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command
            .env("WORLD_SIZE", format!(" {size} "))
            .env("SIM_CUDA_DEVICES", size.max(3).to_string());
        command.envs([
            ("MASTER_ADDR", "127.0.0.1"),
            ("MASTER_PORT", &port),
            ("OMP_NUM_THREADS", "1"),
        ]);
        Running::start(as_rank(command.envs(variables.iter().copied()), folder))
    };
    (0..size).map(start).collect()
}

/// The same for two on one machine.
pub fn by_hand(folder: &Path) -> [Running; 2] {
    by_hand_with(folder, 2, 2, &[]).try_into().ok().unwrap()
}

/// Runs `body` in ranks that must all pass, and returns their messages.
pub fn in_ranks(
    [size, machine]: [usize; 2],
    variables: &[(&str, &str)],
    body: impl FnOnce(&World, &Path),
) -> Vec<String> {
    if let Some(folder) = rank_folder() {
        body(&World::join_with_timeout(Duration::from_secs(60)).unwrap(), &folder);
        return Vec::new();
    }
    let folder = tempfile::tempdir().unwrap();
    by_hand_with(folder.path(), size, machine, variables)
        .into_iter()
        .map(Running::messages)
        .collect()
}

/// The same for two on one machine.
pub fn in_two_ranks(body: impl FnOnce(&World, &Path)) {
    in_ranks([2, 2], &[], body);
}

/// A card for this rank, which is its own if there are enough. With none, the CPU.
pub fn own_device(world: &World) -> AnyDevice {
    let cards = crate::cards();
    world.rank().checked_rem(cards.len()).map_or(AnyDevice::Cpu(0), |card| cards[card])
}
