//! Keeps other crates from making types lie about their tensors.

/// A supertrait that only this crate can implement.
pub trait Sealed {}

/// An argument that only this crate can supply.
pub struct Token;
