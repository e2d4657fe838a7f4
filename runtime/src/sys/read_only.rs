//! Storages that other threads are reading, and that typetorch therefore refuses to write.

use std::sync::{Arc, PoisonError, RwLock};

use rustc_hash::FxHashSet;

use super::inspect::{Id, TensorMeta};
use crate::error::{Error, ErrorKind, Result};

pub(crate) type Storages = Arc<FxHashSet<Id>>;

/// Each set, with the error for a write to it.
static PROTECTED: RwLock<Vec<(Storages, &str)>> = RwLock::new(Vec::new());

/// Protects storages until it is dropped. Its owner keeps them alive for as long.
pub(crate) struct ReadOnly(Storages);

impl ReadOnly {
    pub fn new(storages: Storages, refusal: &'static str) -> Self {
        let mut protected = PROTECTED.write().unwrap_or_else(PoisonError::into_inner);
        protected.push((Arc::clone(&storages), refusal));
        Self(storages)
    }
}

impl Drop for ReadOnly {
    fn drop(&mut self) {
        let mut protected = PROTECTED.write().unwrap_or_else(PoisonError::into_inner);
        protected.retain(|(storages, _)| !Arc::ptr_eq(storages, &self.0));
    }
}

impl TensorMeta<'_> {
    /// Fails if the tensor is on a protected storage.
    pub fn expect_writable(&self) -> Result<()> {
        let protected = PROTECTED.read().unwrap_or_else(PoisonError::into_inner);
        match protected
            .iter()
            .find(|(storages, _)| self.strided && storages.contains(&self.storage))
        {
            Some((_, refusal)) => Err(Error::new(ErrorKind::Invalid, *refusal)),
            None => Ok(()),
        }
    }
}
