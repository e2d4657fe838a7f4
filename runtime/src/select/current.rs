//! The process's one cached choice.

use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard};
use std::{env, fmt::Display, mem};

use super::choice::{Choice, Libtorch, choose};
use super::preference::{Preference, VARIABLE};
use crate::device::AnyDevice;
use crate::error::{Error, ErrorKind, Result};
use crate::locked::Locked;

struct SelectionState {
    preference: Option<Preference>,
    choice: Option<Choice>,
    warned: Vec<String>,
}

fn state() -> MutexGuard<'static, SelectionState> {
    static STATE: Mutex<SelectionState> =
        Mutex::new(SelectionState { preference: None, choice: None, warned: Vec::new() });
    STATE.locked()
}

/// The cached choice, which is made first if there is none.
pub(super) fn choice() -> Choice {
    let mut state = state();
    let preference = state.preference;
    let cached = state.choice.get_or_insert_with(|| {
        let setting = env::var_os(VARIABLE).unwrap_or_default();
        let from_setting = || Preference::from_setting(&setting.to_string_lossy());
        choose(preference.map_or_else(from_setting, |preference| Ok(Some(preference))), &Libtorch)
    });
    let trail = mem::take(&mut cached.trail);
    let choice = cached.clone();
    // A logger may itself ask for the device.
    drop(state);
    for line in trail {
        log::debug!(target: "typetorch", "{line}");
    }
    choice
}

/// The device to run on: the preferred one if it works, else the first GPU that does, else the CPU.
/// Under `torchrun`, the only GPU that a rank tries is the one that `LOCAL_RANK` gives it.
///
/// The preference comes from [`prefer_device`], or else from `TYPETORCH_DEVICE`. One that cannot be
/// followed, and a fall back to the CPU, each warn once: through [`log`], or on standard error if
/// logging is off. The choice is cached until [`reset_device_selection`].
///
/// ```
/// typetorch::prefer_device("cpu:1")?;
/// assert_eq!(typetorch::select_device(), typetorch::AnyDevice::Cpu(1));
/// # Ok::<(), typetorch::Error>(())
/// ```
#[doc(alias("cuda_if_available", "current_accelerator"))]
pub fn select_device() -> AnyDevice {
    let Choice { device, refused, no_gpu, .. } = choice();
    if let Some(refused) = refused {
        warn_once(format!("{refused}. Using {device} instead."));
    }
    if let Some(no_gpu) = no_gpu {
        warn_once(format!("{no_gpu}. Using the CPU; {VARIABLE}=cpu chooses it without a warning."));
    }
    device
}

/// As [`select_device`], but an error where that would warn and fall back.
///
/// With no preference, this therefore insists on a GPU.
pub fn try_select_device() -> Result<AnyDevice> {
    let Choice { device, refused, no_gpu, .. } = choice();
    refused.or(no_gpu).map_or(Ok(device), |why| Err(Error::new(ErrorKind::Unavailable, why)))
}

/// Sets the preference for the next selection, ahead of `TYPETORCH_DEVICE`.
///
/// It takes a [`Backend`](crate::Backend), a device, or text such as `"cuda:1"`. Text that names
/// neither is an error and changes nothing; whether the device works is found out by selection.
pub fn prefer_device(preference: impl Display) -> Result<()> {
    let preference = preference.to_string().parse()?;
    let mut state = state();
    (state.preference, state.choice) = (Some(preference), None);
    Ok(())
}

/// Forgets the cached choice and what [`prefer_device`] set, so that the next selection reads
/// `TYPETORCH_DEVICE` and tries the devices again.
pub fn reset_device_selection() {
    let mut state = state();
    (state.preference, state.choice) = (None, None);
}

pub(crate) fn warn_once(message: String) {
    let mut state = state();
    if state.warned.contains(&message) {
        return;
    }
    state.warned.push(message.clone());
    drop(state);
    if log::max_level() == log::LevelFilter::Off {
        // A closed standard error is no reason to panic.
        let _ = writeln!(io::stderr(), "typetorch: warning: {message}");
    } else {
        log::warn!(target: "typetorch", "{message}");
    }
}
