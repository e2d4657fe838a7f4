//! How generated code reaches a field marked `skip`: by probes, as in [`field`](super::field).
#![allow(missing_docs)]

use std::fmt::{Debug, Pointer};
use std::marker::PhantomData;
use std::sync::{Arc, Mutex, RwLock};

use super::field::{Refused, probes};
use super::{Context, Label, Path, Tree};
use crate::error::{Error, ErrorKind, Result};

probes! {
    LockProbe<M> else SkipProbe<T> = SkipProbe(PhantomData);
    SkipProbe<> else Suspect = Suspect;
    DebugProbe<> else AddressProbe<T> = AddressProbe(PhantomData);
    AddressProbe<> else Opaque = Opaque;
}

// These are functions, so that no error shows the hidden path of a type.

pub fn probe_skipped<M, T>(field: &T) -> LockProbe<M, T> {
    LockProbe::of(field)
}

/// For a field marked `skip, unchecked`.
pub fn unchecked() -> AsPlain {
    AsPlain
}

/// A lock, alone or in a pointer or a container.
pub trait Locked {
    type Inner;
}

impl<T> Locked for Mutex<T> {
    type Inner = T;
}

macro_rules! around_locks {
    ($([$($generics:tt)*] $outer:ty;)*) => {$(
        impl<L: Locked, $($generics)*> Locked for $outer {
            type Inner = L::Inner;
        }
    )*};
}

// The other locks are `Sync` only if their inside is.
around_locks! {
    [] &L; [] Arc<L>; [] std::sync::Weak<L>; [] Box<L>; [] Option<L>; [] Vec<L>; [] RwLock<L>;
    [const N: usize] [L; N]; [K, H] std::collections::HashMap<K, L, H>; [K] std::collections::BTreeMap<K, L>;
}

impl<M, T: Locked<Inner: Tree<M>>> LockProbe<M, T> {
    pub fn access(&self, _: &T) -> AsPlain
    where
        T::Inner: HoldsNoTensor,
    {
        AsPlain
    }
}

impl<T: Sync> SkipProbe<T> {
    pub fn access(&self, _: &T) -> AsPlain {
        AsPlain
    }
}

pub struct Suspect;

impl Suspect {
    pub fn access<T: HoldsNoTensor>(&self, _: &T) -> Refused {
        Refused
    }
}

/// Tensors are never `Sync`, and that shows through any struct or container but a `Mutex`.
#[diagnostic::on_unimplemented(
    message = "the skipped field's type `{Self}` may hold a tensor, which would stay behind",
    label = "this is not `Sync`, and nor is any tensor",
    note = "remove `skip`, and give the type the derives that this one has",
    note = "or, if it surely holds no tensor, write `#[typetorch(skip, unchecked)]`"
)]
pub trait HoldsNoTensor {}

#[diagnostic::do_not_recommend]
impl<T: Sync> HoldsNoTensor for T {}

#[diagnostic::on_unimplemented(
    message = "the skipped field's type `{Self}` is not `Clone`, so a moved value cannot have it",
    label = "a move clones skipped fields",
    note = "derive `Clone` for it, or put it in an `Arc`"
)]
pub trait Cloned {
    fn cloned(&self) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T: Clone> Cloned for T {
    fn cloned(&self) -> Self {
        self.clone()
    }
}

pub struct AsPlain;

impl AsPlain {
    pub fn copy<T: Cloned>(self, field: &T) -> T {
        field.cloned()
    }
}

// A gather must find the same in every shard. It compares a skipped field by its `Debug` form, or
// else by its address.

impl<T: Debug> DebugProbe<T> {
    pub fn report(&self, label: Label, field: &T, at: &Path<'_>, cx: Context<'_>) -> Result<()> {
        at.field(label).map(|at| cx.plain(field, &at))
    }
}

impl<T: Pointer> AddressProbe<T> {
    pub fn report(&self, label: Label, field: &T, at: &Path<'_>, cx: Context<'_>) -> Result<()> {
        at.field(label).map(|at| cx.plain(&format_args!("{:p}", *field), &at))
    }
}

pub struct Opaque;

impl Opaque {
    pub fn report<T>(&self, label: Label, _: &T, at: &Path<'_>, cx: Context<'_>) -> Result<()> {
        let at = at.field(label)?;
        if size_of::<T>() == 0 || at.is_whole() || cx.batch.is_none_or(|batch| !batch.joins()) {
            return Ok(());
        }
        let message = "a gather cannot tell whether this skipped field is the same in all shards: \
                       derive `Debug` for its type, or mark it `#[typetorch(skip, copy)]` if it is";
        Err(Error::new(ErrorKind::Invalid, message).at(at))
    }
}
