//! Joins the other processes of a job, by the environment variables that `torchrun` sets.

use std::{fmt::Display, str::FromStr, time::Duration};

use super::link::Link;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::group::Store;

/// This process's place in its job.
#[derive(Clone, Copy, Debug)]
pub(super) struct LaunchSettings {
    pub rank: u16,
    pub size: u16,
    pub local_rank: u16,
}

fn variable<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>> {
    let text = std::env::var(name).unwrap_or_default();
    let parse = |text: &str| {
        text.parse().map_err(|error| {
            Error::new(ErrorKind::Invalid, format!("{name}={text:?} is not valid: {error}"))
        })
    };
    Some(text.trim()).filter(|text| !text.is_empty()).map(parse).transpose()
}

fn required<T: FromStr<Err: Display>>(name: &str) -> Result<T> {
    variable(name)?.ok_or_else(|| {
        let message = format!(
            "WORLD_SIZE is set but {name} is not: start the program with `torchrun --no-python`"
        );
        Error::new(ErrorKind::Invalid, message)
    })
}

pub(super) fn join(timeout: Duration) -> Result<(LaunchSettings, Option<Link>)> {
    let place = place()?;
    Ok((place, (place.size > 1).then(|| connect(place, timeout)).transpose()?))
}

pub(super) fn place() -> Result<LaunchSettings> {
    let size = variable("WORLD_SIZE")?.unwrap_or(1);
    if size == 1 {
        return Ok(LaunchSettings { rank: 0, size, local_rank: 0 });
    }
    let rank = required("RANK")?;
    if rank >= size {
        return Err(Error::new(
            ErrorKind::Invalid,
            format!("RANK={rank} is not below WORLD_SIZE={size}"),
        ));
    }
    Ok(LaunchSettings { rank, size, local_rank: variable("LOCAL_RANK")?.unwrap_or(0) })
}

/// How many ranks this machine has, if the launcher says.
pub(super) fn ranks_on_machine() -> Result<Option<u16>> {
    variable("LOCAL_WORLD_SIZE")
}

fn connect(LaunchSettings { rank, size, .. }: LaunchSettings, timeout: Duration) -> Result<Link> {
    if !cfg!(feature = "distributed") {
        let message = format!(
            "this process is one of {size}, and would train alone: build it with typetorch's feature `distributed`"
        );
        return Err(Error::new(ErrorKind::Invalid, message));
    }
    let (host, port): (String, u16) = (required("MASTER_ADDR")?, required("MASTER_PORT")?);
    let agent_store = variable::<String>("TORCHELASTIC_USE_AGENT_STORE")?
        .is_some_and(|flag| flag.eq_ignore_ascii_case("true"));
    // A job on one machine has no reason to listen to the network.
    let one_machine = ranks_on_machine()? == Some(size);
    let loopback = if cfg!(target_os = "linux") { "lo" } else { "lo0" };
    let interfaces = variable::<String>("GLOO_SOCKET_IFNAME")?
        .or(one_machine.then(|| loopback.into()))
        .unwrap_or_default();
    let interface = interfaces.split(',').next().unwrap_or_default().trim();
    let join = || {
        let store = Store::connect(&host, port, rank == 0 && !agent_store, timeout)?;
        Link::connect(store, interface, (rank.into(), size.into()), timeout)
    };
    join().map_err(|error| {
        let message =
            format!("rank {rank} of {size} could not join the others at {host}:{port}: {error}");
        Error::new(ErrorKind::Replica, message)
    })
}
