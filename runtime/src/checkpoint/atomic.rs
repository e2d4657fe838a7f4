//! Replaces a file so that it is never seen half written, even after a crash.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use tempfile::NamedTempFile;

use super::output::{Output, STRETCH};
use crate::error::{Error, ErrorKind, Result};

const SUFFIX: &str = ".partial";

/// How many random characters a temporary file's name has.
const RANDOM: usize = 8;

/// As many as Linux follows.
const MAX_SYMLINKS: usize = 40;

/// Has `write` fill a new file, syncs that, and renames it over the file that `path` leads to.
pub(super) fn replace(
    path: &Path,
    write: impl FnOnce(&mut Output<'_>) -> Result<()>,
) -> Result<()> {
    let (target, old) = resolve(path)?;
    let folder =
        target.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let directory = File::open(folder)
        .map_err(|error| Error::io(error).within(format_args!("folder {}", folder.display())))?;
    let name = target.file_name().unwrap_or_default().to_string_lossy();
    let name = &name[..name.floor_char_boundary(200)];
    let prefix = format!(".{name}.");
    remove_abandoned(folder, name);

    let temporary = create(folder, &prefix, old.as_ref()).map_err(Error::io)?;
    write_through(temporary.as_file(), write)?;
    // Freeing a large file takes a third as long as writing one, and happens at its last close.
    let replaced = old.filter(|old| old.len() > STRETCH as u64).map(|_| File::open(&target));
    temporary.persist(&target).map_err(|error| Error::io(error.error))?;
    let synced = directory.sync_all();
    if let Some(Ok(replaced)) = replaced {
        // If no thread starts, the file is closed here.
        let _ = std::thread::Builder::new().spawn(move || drop(replaced));
    }
    match synced {
        // Some network file systems have no sync for a folder, and need none.
        Err(error) if error.kind() != io::ErrorKind::InvalidInput => {
            Err(Error::io(error).within("it is written, but its folder could not be synced"))
        }
        _ => Ok(()),
    }
}

/// Follows symlinks, also to a file that is yet to be made. Returns too what is there now.
fn resolve(path: &Path) -> Result<(PathBuf, Option<Metadata>)> {
    let refuse = |message| Err(Error::new(ErrorKind::Io, message));
    let mut path = path.to_owned();
    for _ in 0..MAX_SYMLINKS {
        match fs::symlink_metadata(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((path, None)),
            Err(error) => return Err(Error::io(error)),
            Ok(old) if old.is_symlink() => {
                path = path.with_file_name(fs::read_link(&path).map_err(Error::io)?)
            }
            Ok(old) if old.is_dir() => return refuse("it is a folder: name a file in it"),
            Ok(old) if !old.is_file() => return refuse("it is not a regular file"),
            Ok(old) if old.permissions().readonly() => return refuse("it is read-only"),
            Ok(old) => return Ok((path, Some(old))),
        }
    }
    refuse("its symlinks form a loop")
}

/// A locked temporary file with the owner and permissions of the `old` one, or else the usual.
fn create(folder: &Path, prefix: &str, old: Option<&Metadata>) -> io::Result<NamedTempFile> {
    let temporary = tempfile::Builder::new()
        .prefix(prefix)
        .suffix(SUFFIX)
        .rand_bytes(RANDOM)
        .permissions(Permissions::from_mode(if old.is_some() { 0o600 } else { 0o666 }))
        .tempfile_in(folder)?;
    let file = temporary.as_file();
    // Not every file system has locks, owners and modes, and only root can give a file away.
    let _ = file.lock();
    if let Some(old) = old {
        let _ = fchown(file, None, Some(old.gid()));
        let _ = file.set_permissions(old.permissions());
        let _ = fchown(file, Some(old.uid()), None);
    }
    Ok(temporary)
}

/// The name of the file that the temporary file `name` is to become, if it is one.
pub(super) fn target_of(name: &str) -> Option<&str> {
    let (target, random) = name.strip_prefix('.')?.strip_suffix(SUFFIX)?.rsplit_once('.')?;
    (random.len() == RANDOM).then_some(target)
}

/// Removes what killed saves to the same path left. A live save locks its file before it writes.
fn remove_abandoned(folder: &Path, target: &str) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        if name.to_str().and_then(target_of) == Some(target)
            && entry.metadata().is_ok_and(|file| file.is_file() && file.len() > 0)
            && File::open(entry.path()).is_ok_and(|file| file.try_lock_shared().is_ok())
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Writes and syncs `file`. A second thread syncs what is written so far, so that the disk works
/// while the rest is still being copied.
fn write_through(file: &File, write: impl FnOnce(&mut Output<'_>) -> Result<()>) -> Result<()> {
    let (wake, woken) = mpsc::sync_channel(1);
    std::thread::scope(|scope| {
        let sync = move || woken.iter().try_for_each(|()| file.sync_data());
        let syncer = std::thread::Builder::new().spawn_scoped(scope, sync).map_err(Error::io)?;
        let mut out = Output::new(file, wake);
        write(&mut out)?;
        out.finish()?;
        let synced = syncer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        synced.and_then(|()| file.sync_all()).map_err(Error::io)
    })
}
