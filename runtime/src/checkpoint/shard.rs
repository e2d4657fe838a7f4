//! One file of a checkpoint, which must stay as it was when its header was read.

use std::fs::{self, File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::SystemTime;

use super::refused;
use crate::error::{Error, ErrorKind, Result};

pub(super) struct Shard {
    /// `None` if it is opened anew for each use.
    file: Option<Arc<File>>,
    /// The file as it was last opened, which those who use it at one time share.
    reopened: Mutex<Weak<File>>,
    path: PathBuf,
    stamp: Stamp,
    pub data_start: u64,
}

/// Which file it is, and what shows a write to it.
#[derive(PartialEq)]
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

impl Shard {
    /// The shard at `path`, which `metadata` describes. It keeps `file` open, if that is given.
    pub fn new(
        path: &Path,
        metadata: Metadata,
        data_start: u64,
        file: Option<File>,
    ) -> Result<Self> {
        let path = std::path::absolute(path).map_err(Error::io)?;
        Ok(Self {
            file: file.map(Arc::new),
            reopened: Mutex::default(),
            path,
            stamp: metadata.into(),
            data_start,
        })
    }

    pub fn stays_open(&self) -> bool {
        self.file.is_some()
    }

    pub fn file(&self) -> Result<Arc<File>> {
        let mut reopened = self.reopened.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(file) = self.file.clone().or_else(|| reopened.upgrade()) {
            return Ok(file);
        }
        let (file, metadata) = open_file(&self.path)?;
        self.compare(metadata)?;
        let file = Arc::new(file);
        *reopened = Arc::downgrade(&file);
        Ok(file)
    }

    /// Checks that the file has not been written in place since its header was read.
    pub fn check_unchanged(&self) -> Result<()> {
        let now = self.file.as_ref().map_or_else(|| fs::metadata(&self.path), |f| f.metadata());
        self.compare(now.map_err(Error::io)?)
    }

    fn compare(&self, now: Metadata) -> Result<()> {
        let verb = match Stamp::from(now) {
            now if now == self.stamp => return Ok(()),
            now if now.identity != self.stamp.identity => "was replaced",
            now if now.len < self.stamp.len => "shrank",
            _ => "was written to",
        };
        Err(Error::new(ErrorKind::Io, format!("the file {verb} while it was open")))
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
