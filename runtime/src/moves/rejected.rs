//! The error of a call that consumes its value.

use std::fmt;
use std::sync::{Mutex, PoisonError};

use crate::error::Error;
use crate::transfer::{Request, transfer};
use crate::tree::Rebuild;

/// A failure that hands back the value, unchanged.
///
/// `?` turns it into an [`Error`] or an `anyhow::Error`, and drops the value with that.
///
/// ```
/// use typetorch::prelude::*;
///
/// let x = Tensor::<S1<3>, f32, _>::ones(Cpu);
/// let x = x.into_device(Cuda::<100>).unwrap_err().into_value();
/// assert_eq!(x.sum().item(), 3.0);
/// ```
pub struct Rejected<T> {
    // A tensor is not `Sync`, and `anyhow` wants errors that are.
    value: Box<Mutex<T>>,
    error: Error,
}

impl<T> Rejected<T> {
    pub(crate) fn new(value: T, error: Error) -> Self {
        Self { value: Box::new(Mutex::new(value)), error }
    }

    pub(super) fn attempt<Out: Rebuild<T>>(value: T, request: Request<'_>) -> Result<Out, Self> {
        transfer(&value, request).map_err(|error| Self::new(value, error))
    }

    /// Why the call failed.
    pub fn error(&self) -> &Error {
        &self.error
    }

    /// The value that the call was given.
    pub fn into_value(self) -> T {
        self.value.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> From<Rejected<T>> for Error {
    fn from(rejected: Rejected<T>) -> Self {
        rejected.error
    }
}

impl<T> fmt::Display for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Rejected<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}
