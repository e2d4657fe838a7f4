//! Locks that a panic does not poison.

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) trait Locked<T: ?Sized> {
    /// Takes the lock, also after its holder has panicked: what ours guard is valid at any point.
    fn locked(&self) -> MutexGuard<'_, T>;
}

impl<T: ?Sized> Locked<T> for Mutex<T> {
    fn locked(&self) -> MutexGuard<'_, T> {
        self.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
