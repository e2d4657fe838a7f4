//! Real ranks on loopback. A test starts copies of this program, which run its other half.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, net::TcpListener};

use tempfile::NamedTempFile;
use typetorch::World;
use typetorch_tests::commands::succeed;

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

    #[track_caller]
    pub fn assert_passes(mut self) {
        let passed = self.child.wait().unwrap().success();
        assert!(passed, "{}", String::from_utf8_lossy(&fs::read(&self.messages).unwrap()));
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

/// Starts two ranks with no launcher, which would end one as soon as the other died.
pub fn by_hand(folder: &Path) -> [Running; 2] {
    let port = free_port();
    ["0", "1"].map(|rank| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.envs([
            ("RANK", rank),
            ("WORLD_SIZE", " 2 "),
            ("MASTER_ADDR", "127.0.0.1"),
            ("MASTER_PORT", &port),
        ]);
        Running::start(as_rank(&mut command, folder))
    })
}

/// Runs `body` in two ranks, both of which must pass.
pub fn in_two_ranks(body: impl FnOnce(&World, &Path)) {
    match rank_folder() {
        Some(folder) => body(&World::join_with_timeout(Duration::from_secs(60)).unwrap(), &folder),
        None => {
            let folder = tempfile::tempdir().unwrap();
            by_hand(folder.path()).into_iter().for_each(Running::assert_passes);
        }
    }
}
