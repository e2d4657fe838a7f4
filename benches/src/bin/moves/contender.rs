//! The processes that are timed. This program is also those of typetorch, of tch and of the bare hardware.
//!
//! Each answers the lines that it reads: `checksum`; `once` for the time of one call; or a number of calls for
//! their mean time, with the drops.

use std::process::Command;
use std::{env, io, path::Path, thread};

use anyhow::Result;
use memmap2::{Advice, MmapMut};
use typetorch::prelude::*;
use typetorch_benches::peer::{Peer, python};
use typetorch_benches::timing::{IDLE, timed, timed_each};

use crate::work::{Source, Work};

#[derive(Clone, Copy)]
pub enum Contender {
    Ours,
    Tch,
    PyTorch,
}

impl Contender {
    pub const ALL: [Self; 3] = [Self::Ours, Self::Tch, Self::PyTorch];

    /// Its process, once that has the model in `file`.
    pub fn start(self, work: Work, file: &Path) -> Result<Peer> {
        let mut command = match self {
            Self::Ours => this_program("--ours")?,
            Self::Tch => this_program("--tch")?,
            Self::PyTorch => python(include_str!("../../../peers/moves.py"))?,
        };
        let peer = Peer::start(command.arg(work.request()).arg(file))?;
        peer.receive::<String>().map(|_| peer)
    }

    pub fn once(self, work: Work, file: &Path) -> Result<f64> {
        let peer = self.start(work, file)?;
        thread::sleep(IDLE);
        peer.ask("once")
    }
}

fn this_program(flag: &str) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.arg(flag);
    Ok(command)
}

/// The time of the faster way to fill new memory once with what `work` makes of `bytes`.
pub fn fill(work: Work, bytes: usize) -> Result<f64> {
    let bytes = work.result_bytes(bytes).to_string();
    let time =
        |pages: &str| Peer::start(this_program("--fill")?.args([pages, &bytes]))?.receive::<f64>();
    Ok(time("small")?.min(time("huge")?))
}

/// Does a contender's part if the arguments ask for one, and says whether they did.
pub fn serve() -> Result<bool> {
    let arguments = Vec::from_iter(env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["--ours", work, file] => {
            let source = Source::new(Work::from_request(work)?, file.as_ref())?;
            answer(|| source.ours())
        }
        ["--tch", work, file] => {
            let source = Source::new(Work::from_request(work)?, file.as_ref())?;
            answer(|| source.plain_tch())
        }
        ["--fill", pages, bytes] => fill_pages(pages == "huge", bytes.parse()?),
        _ => return Ok(false),
    }
    .map(|()| true)
}

fn answer<T: Parameters>(work: impl Fn() -> Result<T>) -> Result<()> {
    println!("ready");
    for request in io::stdin().lines() {
        let answer = match request?.as_str() {
            "once" => timed(&work)?,
            "checksum" => {
                work()?.tensor_table()?.iter().map(|row| checksum(row.tensor().as_tch())).sum()
            }
            calls => timed_each(calls.parse()?, || work().expect("it has worked before"))?,
        };
        println!("{answer}");
    }
    Ok(())
}

/// The sum of the bits, sixteen at a time.
fn checksum(tensor: &tch::Tensor) -> f64 {
    tensor.detach().view(-1).view_dtype(tch::Kind::Int16).sum(None).int64_value(&[]) as f64
}

fn fill_pages(huge: bool, bytes: usize) -> Result<()> {
    const STRETCH: usize = 2 << 20;
    let (source, threads) = (vec![1_u8; bytes], tch::get_num_threads() as usize);
    thread::sleep(IDLE);
    let fill = |from: &[u8]| -> io::Result<MmapMut> {
        let mut map = MmapMut::map_anon(from.len().next_multiple_of(STRETCH))?;
        map.advise(if huge { Advice::HugePage } else { Advice::NoHugePage })?;
        for (start, from) in (0..).step_by(STRETCH).zip(from.chunks(STRETCH)) {
            map.advise_range(Advice::PopulateWrite, start, from.len())?;
            map[start..][..from.len()].copy_from_slice(from);
        }
        Ok(map)
    };
    let time = timed(|| {
        thread::scope(|scope| {
            let parts =
                source.chunks(bytes.div_ceil(threads)).map(|part| scope.spawn(move || fill(part)));
            Vec::from_iter(parts)
                .into_iter()
                .map(|part| part.join().expect("it ends"))
                .collect::<io::Result<Vec<_>>>()
        })
    });
    time.map(|time| println!("{time}"))
}
