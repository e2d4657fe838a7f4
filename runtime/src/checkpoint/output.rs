//! A buffered file that takes bytes straight from tensors, and calls for a sync as it grows.

use std::{fs::File, io::Write, sync::mpsc::SyncSender};

use crate::error::{Error, Result};
use crate::sys::bytes::Bytes;

/// The disk is asked to catch up after this many bytes.
pub(super) const STRETCH: usize = 8 << 20;

const BUFFER: usize = 256 << 10;

pub(super) struct Output<'f> {
    file: &'f File,
    buffer: Vec<u8>,
    unsynced: usize,
    wake: SyncSender<()>,
}

impl<'f> Output<'f> {
    /// `wake` is the call for a sync.
    pub fn new(file: &'f File, wake: SyncSender<()>) -> Self {
        Self { file, buffer: Vec::with_capacity(BUFFER), unsynced: 0, wake }
    }

    pub fn write_slice(&mut self, bytes: &[u8]) -> Result<()> {
        self.flush()?;
        self.file.write_all(bytes).map_err(Error::io)
    }

    pub fn write(&mut self, bytes: Bytes<'_>) -> Result<()> {
        if self.buffer.len() + bytes.len() > BUFFER {
            self.flush()?;
        }
        if bytes.len() < BUFFER {
            let start = self.buffer.len();
            self.buffer.resize(start + bytes.len(), 0);
            return bytes.copy_to_slice(&mut self.buffer[start..]);
        }
        for start in (0..bytes.len()).step_by(STRETCH) {
            let part = bytes.slice(start..bytes.len().min(start + STRETCH));
            part.write_to(self.file)?.map_err(Error::io)?;
            self.count(part.len());
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.flush()
    }

    fn flush(&mut self) -> Result<()> {
        self.file.write_all(&self.buffer).map_err(Error::io)?;
        self.count(self.buffer.len());
        self.buffer.clear();
        Ok(())
    }

    fn count(&mut self, written: usize) {
        self.unsynced += written;
        if self.unsynced >= STRETCH {
            self.unsynced = 0;
            // If a call is waiting already, that sync will cover these bytes too.
            let _ = self.wake.try_send(());
        }
    }
}
