//! One file of a checkpoint, which must stay as it was when its header was read.

use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::SystemTime;

use super::refused;
use crate::error::{Error, ErrorKind, Result};
use crate::locked::Locked;
use crate::sys::medium::Medium;

pub(super) struct Shard<'a> {
    /// `None` if it is opened anew for each use.
    medium: Option<Arc<Medium<'a>>>,
    /// Such a file, once it must stay open after all.
    kept: OnceLock<Arc<Medium<'static>>>,
    /// The file as it was last opened, which those who use it at one time share.
    reopened: Mutex<Weak<Medium<'static>>>,
    /// `None` for bytes in memory.
    origin: Option<(PathBuf, Stamp)>,
}

/// Which file it is, and what shows a write to it.
#[derive(Clone, PartialEq)]
struct Stamp {
    identity: (u64, u64),
    len: u64,
    modified: Option<SystemTime>,
}

impl From<Metadata> for Stamp {
    fn from(file: Metadata) -> Self {
        Self { identity: (file.dev(), file.ino()), len: file.len(), modified: file.modified().ok() }
    }
}

impl<'a> Shard<'a> {
    /// The shard at a path, which the metadata describes. It keeps `medium` open, if that is given.
    pub fn new(origin: Option<(&Path, Metadata)>, medium: Option<Medium<'a>>) -> Result<Self> {
        let origin = origin.map(|(path, file)| Ok((std::path::absolute(path)?, file.into())));
        let origin = origin.transpose().map_err(Error::io)?;
        Ok(Self {
            medium: medium.map(Arc::new),
            kept: OnceLock::new(),
            reopened: Mutex::default(),
            origin,
        })
    }

    /// The same file, opened anew for each use. `None` for bytes in memory.
    pub fn closed(&self) -> Option<Shard<'static>> {
        let origin = Some(self.origin.clone()?);
        Some(Shard { medium: None, kept: OnceLock::new(), reopened: Mutex::default(), origin })
    }

    /// Empty for bytes in memory.
    pub fn path(&self) -> &Path {
        self.origin.as_ref().map_or(Path::new(""), |(path, _)| path)
    }

    /// What another process that has opened the same file knows too, perhaps on another machine.
    pub fn identity(&self) -> Option<(&Path, u64, Option<SystemTime>)> {
        self.origin.as_ref().map(|(path, stamp)| (&**path, stamp.len, stamp.modified))
    }

    /// Has it stay open from now on, so that it can be read after its name is gone.
    pub fn keep_open(&self) -> Result<()> {
        self.reopen().map(|file| drop(self.kept.set(file)))
    }

    pub fn stays_open(&self) -> bool {
        self.held().is_some()
    }

    fn held(&self) -> Option<&Arc<Medium<'a>>> {
        self.medium.as_ref().or(self.kept.get())
    }

    pub fn open(&self) -> Result<Arc<Medium<'a>>> {
        self.held().cloned().map_or_else(|| self.reopen(), Ok)
    }

    fn reopen(&self) -> Result<Arc<Medium<'static>>> {
        let mut reopened = self.reopened.locked();
        if let Some(file) = reopened.upgrade() {
            return Ok(file);
        }
        let (path, stamp) = self.origin.as_ref().expect("only a file is closed");
        let (file, metadata) = open_file(path)?;
        stamp.compare(metadata)?;
        let file = Arc::new(Medium::File(file));
        *reopened = Arc::downgrade(&file);
        Ok(file)
    }

    /// Checks that the file has not been written in place since its header was read.
    pub fn check_unchanged(&self) -> Result<()> {
        let Some((path, stamp)) = &self.origin else { return Ok(()) };
        let now = match self.held().map(|medium| &**medium) {
            Some(Medium::File(file)) => file.metadata(),
            _ => fs::metadata(path),
        };
        stamp.compare(now.map_err(Error::io)?)
    }
}

impl Stamp {
    fn compare(&self, now: Metadata) -> Result<()> {
        let verb = match Self::from(now) {
            now if now == *self => return Ok(()),
            now if now.identity != self.identity => "was replaced",
            now if now.len < self.len => "shrank",
            _ => "was written to",
        };
        Err(Error::new(ErrorKind::Io, format!("the file {verb} while it was in use")))
    }
}

pub(super) fn open_file(path: &Path) -> Result<(File, Metadata)> {
    // Opening a named pipe would wait for a writer.
    if !fs::metadata(path).map_err(Error::io)?.is_file() {
        return Err(refused("it is not a regular file"));
    }
    let file = File::open(path).map_err(Error::io)?;
    let metadata = file.metadata().map_err(Error::io)?;
    Ok((file, metadata))
}
