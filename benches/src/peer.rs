//! PyTorch, in a process that stays up and answers one line for each line it is sent.

use std::cell::RefCell;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, error::Error, fmt::Display, fs, str::FromStr};

use anyhow::{Context, Result};

/// A running program that times work on request.
pub struct Peer(RefCell<(Child, Lines<BufReader<ChildStdout>>)>);

/// A command that runs `script`, which is built in so that a benchmark runs from any folder.
pub fn python(script: &str) -> Result<Command> {
    let mut command = Command::new(env::var_os("TYPETORCH_PYTHON").context("run `make bench`")?);
    command.args(["-c", script]);
    Ok(command)
}

/// The most memory that a `process`, or `self`, has had, in MiB.
pub fn peak_mib(process: impl Display) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let line = status.lines().find(|line| line.starts_with("VmHWM")).context("no peak")?;
    Ok(line.split_whitespace().nth(1).context("no number")?.parse::<f64>()? / 1024.0)
}

impl Peer {
    /// Starts the program. It ends when its input does.
    pub fn start(command: &mut Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers =
            BufReader::new(child.stdout.take().context("the peer has no output")?).lines();
        Ok(Self(RefCell::new((child, answers))))
    }

    /// The id of its process.
    pub fn id(&self) -> u32 {
        self.0.borrow().0.id()
    }

    /// Sends a request without waiting for its answer.
    pub fn send(&self, request: &str) -> Result<()> {
        Ok(writeln!(
            self.0.borrow().0.stdin.as_ref().context("the peer has no input")?,
            "{request}"
        )?)
    }

    /// Waits for the next answer.
    pub fn receive<T: FromStr<Err: Error + Send + Sync + 'static>>(&self) -> Result<T> {
        Ok(self.0.borrow_mut().1.next().context("the peer has ended")??.parse()?)
    }

    /// Sends a request, and waits for its answer.
    pub fn ask<T: FromStr<Err: Error + Send + Sync + 'static>>(&self, request: &str) -> Result<T> {
        self.send(request).and_then(|()| self.receive())
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // Waiting closes the input first.
        let _ = self.0.get_mut().0.wait();
    }
}
