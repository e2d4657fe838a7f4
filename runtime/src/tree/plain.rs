//! Standard types that hold no tensor.

use std::{collections, fmt::Debug, marker::PhantomData, sync::atomic};

use super::{Context, Moves, Path, Retag, Visit, VisitMut, Walk};
use crate::device::AnyDevice;
use crate::error::Result;

/// A type known to hold no tensor, even behind a lock, so that sharing it leaves nothing behind.
pub trait Inert: Debug {}

/// Calls `$with!` on the types that a move clones, as `[generics] type;` rows.
macro_rules! for_plain_types {
    ($with:ident) => {
        $with! {
            [] (); [] bool; [] char; [] String; [] f32; [] f64; [] half::f16; [] half::bf16;
            [] i8; [] i16; [] i32; [] i64; [] i128; [] isize;
            [] u8; [] u16; [] u32; [] u64; [] u128; [] usize;
            [] std::num::NonZeroU8; [] std::num::NonZeroU16; [] std::num::NonZeroU32;
            [] std::num::NonZeroU64; [] std::num::NonZeroUsize;
            [] std::num::NonZeroI8; [] std::num::NonZeroI16; [] std::num::NonZeroI32;
            [] std::num::NonZeroI64; [] std::num::NonZeroIsize;
            [] std::path::PathBuf; [] std::ffi::OsString; [] std::ffi::CString;
            [] std::time::Duration; [] std::time::Instant; [] std::time::SystemTime;
            [] std::cmp::Ordering; [] std::ops::RangeFull; [] tch::Kind; [] tch::Reduction;
            [] crate::Mps; [const N: usize,] crate::CpuN<N>; [const N: usize,] crate::Cuda<N>;
            ['r, P: crate::tree::Inert + ToOwned<Owned: std::fmt::Debug> + ?Sized,] std::borrow::Cow<'r, P>;
            [P: crate::tree::Inert + ?Sized,] std::sync::Arc<P>;
            [P: crate::tree::Inert + ?Sized,] std::rc::Rc<P>;
            [P: crate::tree::Inert + Copy,] std::cell::Cell<P>;
            [P: crate::tree::Inert + Clone,] std::num::Wrapping<P>;
            [P: crate::tree::Inert + Clone,] std::ops::Range<P>;
            [P: crate::tree::Inert + Clone,] std::ops::RangeInclusive<P>;
            [P: crate::tree::Inert + Clone,] std::collections::BTreeSet<P>;
            [P: crate::tree::Inert + Clone, H: Clone,] std::collections::HashSet<P, H>;
        }
    };
}
pub(crate) use for_plain_types;

/// Calls `$with!` on the tensor-free types that a move rebuilds in a way of their own.
macro_rules! for_rebuilt_types {
    ($with:ident) => {
        $with! {
            [] crate::AnyDevice; [] tch::Device;
            [] std::sync::atomic::AtomicBool; [] std::sync::atomic::AtomicUsize;
            [] std::sync::atomic::AtomicU32; [] std::sync::atomic::AtomicU64;
            [] std::sync::atomic::AtomicI32; [] std::sync::atomic::AtomicI64;
        }
    };
}
pub(crate) use for_rebuilt_types;

macro_rules! no_nodes {
    ($([$($generics:tt)*] $plain:ty;)*) => {
        no_nodes!($([$($generics)*] $plain, is_inert;)*);
    };
    ($([$($generics:tt)*] $plain:ty, $($inert:ident)?;)*) => {$(
        impl<$($generics)* M> Walk<M> for $plain {
            fn walk(&self, _: &Path<'_>, _: &mut Visit<'_>) -> Result<()> {
                Ok(())
            }

            fn walk_mut<'a>(&'a mut self, _: &Path<'_>, _: &mut VisitMut<'a, '_>) -> Result<()> {
                Ok(())
            }

            $(fn $inert() -> bool {
                true
            })?
        }
    )*};
}
for_plain_types!(no_nodes);
for_rebuilt_types!(no_nodes);
no_nodes!([P: ?Sized,] PhantomData<P>;);
no_nodes!([] str,;);

macro_rules! cloned {
    ($([$($generics:tt)*] $plain:ty;)*) => {$(
        impl<$($generics)*> Inert for $plain {}

        impl<$($generics)*> Retag<Self> for $plain {
            #[inline]
            fn retag(source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
                cx.note_plain(at, source);
                Ok(Self::clone(source))
            }
        }
    )*};
}
for_plain_types!(cloned);
cloned!([] Box<str>;);

// For a move, references to plain data are fields and no more. As `ToDevice` types of their own they
// would blur the error for a method called on `&Model` where `Model` lacks the derive.
impl<P: Inert + ?Sized> Walk<Moves> for &P {
    fn walk(&self, _: &Path<'_>, _: &mut Visit<'_>) -> Result<()> {
        Ok(())
    }

    fn walk_mut<'a>(&'a mut self, _: &Path<'_>, _: &mut VisitMut<'a, '_>) -> Result<()> {
        Ok(())
    }

    fn is_inert() -> bool {
        true
    }
}
cloned!(['r, P: Inert + ?Sized,] &'r P;);

macro_rules! atomics {
    ($($atomic:ident)*) => {$(
        impl Retag<Self> for atomic::$atomic {
            fn retag(source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
                cx.note_plain(at, source);
                Ok(Self::new(source.load(atomic::Ordering::SeqCst)))
            }
        }
    )*};
}
atomics!(AtomicBool AtomicUsize AtomicU32 AtomicU64 AtomicI32 AtomicI64);

impl<A: ?Sized, B: ?Sized> Retag<PhantomData<A>> for PhantomData<B> {
    fn retag(_: &PhantomData<A>, _: &Path<'_>, _: Context<'_>) -> Result<Self> {
        Ok(Self)
    }
}

/// A model keeps a device to make tensors beside its own, so the field follows a move.
impl Retag<Self> for AnyDevice {
    fn retag(source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        cx.device(*source, at)
    }
}

impl Retag<Self> for tch::Device {
    fn retag(source: &Self, _: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        let now = AnyDevice::try_from(*source).ok();
        Ok(now.and_then(|now| cx.routed(now, true)).map_or(*source, Self::from))
    }
}

impl Inert for AnyDevice {}
impl Inert for str {}
impl Inert for std::path::Path {}
impl Inert for std::ffi::OsStr {}
impl<T: Inert> Inert for [T] {}
impl<T: Inert> Inert for Vec<T> {}
impl<T: Inert> Inert for Option<T> {}
impl<T: Inert, const N: usize> Inert for [T; N] {}
impl<K: Inert, V: Inert> Inert for collections::BTreeMap<K, V> {}
impl<K: Inert, V: Inert, H> Inert for collections::HashMap<K, V, H> {}

macro_rules! inert_tuple {
    ($(($index:tt $a:ident $b:ident))*) => {
        impl<$($a: Inert),*> Inert for ($($a,)*) {}
    };
}
super::for_tuples!(inert_tuple);
