//! What a checkpoint is read from: a file, or its bytes in memory.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use super::bytes::Bytes;
use crate::error::{Error, ErrorKind, Result};

pub(crate) enum Medium<'a> {
    /// Read, not mapped, so that a file that shrinks is an error and not a crash.
    File(File),
    Memory(Cow<'a, [u8]>),
}

/// What is left of `all` from `offset` on.
fn tail(all: &[u8], offset: u64) -> &[u8] {
    all.get(usize::try_from(offset).unwrap_or(usize::MAX)..).unwrap_or_default()
}

impl Medium<'_> {
    /// Fills `to` with the bytes from `offset` on.
    pub fn fill(&self, to: Bytes<'_>, offset: u64) -> Result<()> {
        let read = match self {
            Self::File(file) => to.read_from(file, offset)?,
            Self::Memory(all) => match tail(all, offset).get(..to.len()) {
                Some(part) => Ok(to.copy_from_slice(part)?),
                None => Err(io::ErrorKind::UnexpectedEof.into()),
            },
        };
        read.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => {
                Error::new(ErrorKind::Io, "the file shrank while it was being read")
                    .with_source(error)
            }
            _ => Error::io(error).within("the file could not be read"),
        })
    }

    /// Has the system begin to read the `len` bytes from `offset` on, which are soon to be needed.
    pub fn will_need(&self, offset: u64, len: usize) {
        #[cfg(target_os = "linux")]
        if let Self::File(file) = self {
            let file = std::os::fd::AsRawFd::as_raw_fd(file);
            // SAFETY: the file is open, and the call only gives advice.
            unsafe { libc::posix_fadvise(file, offset as _, len as _, libc::POSIX_FADV_WILLNEED) };
        }
    }

    /// A reader of the bytes from `start` up to `end`, whose positions are those of the whole.
    pub fn reader(&self, start: u64, end: u64) -> Reader<'_> {
        Reader { medium: self, position: start, end }
    }
}

pub(crate) struct Reader<'a> {
    medium: &'a Medium<'a>,
    position: u64,
    end: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.end.saturating_sub(self.position).min(buffer.len() as u64);
        let buffer = &mut buffer[..left as usize];
        let count = match self.medium {
            _ if left == 0 => 0,
            Medium::File(file) => file.read_at(buffer, self.position)?,
            Medium::Memory(all) => tail(all, self.position).read(buffer)?,
        };
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Reader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
            SeekFrom::End(distance) => self.end.checked_add_signed(distance),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
