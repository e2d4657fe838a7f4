//! Standard types that hold no tensor.

use std::{collections, fmt::Debug, marker::PhantomData, sync::atomic};

use super::{Context, Moves, Path, Rebuild, Tree, Visit, VisitMut, walks};
use crate::device::AnyDevice;
use crate::error::Result;

/// A type known to hold no tensor, even behind a lock, so that sharing it leaves nothing behind.
pub trait TensorFree: Debug {}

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
            ['r, P: crate::tree::TensorFree + ToOwned<Owned: std::fmt::Debug> + ?Sized,] std::borrow::Cow<'r, P>;
            [P: crate::tree::TensorFree + ?Sized,] std::sync::Arc<P>;
            [P: crate::tree::TensorFree + ?Sized,] std::rc::Rc<P>;
            [P: crate::tree::TensorFree + Copy,] std::cell::Cell<P>;
            [P: crate::tree::TensorFree + Clone,] std::num::Wrapping<P>;
            [P: crate::tree::TensorFree + Clone,] std::ops::Range<P>;
            [P: crate::tree::TensorFree + Clone,] std::ops::RangeInclusive<P>;
            [P: crate::tree::TensorFree + Clone,] std::collections::BTreeSet<P>;
            [P: crate::tree::TensorFree + Clone, H: Clone,] std::collections::HashSet<P, H>;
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
        no_nodes!($([$($generics)*] $plain, is_tensor_free;)*);
    };
    ($([$($generics:tt)*] $plain:ty, $($tensor_free:ident)?;)*) => {$(
        impl<$($generics)* M> Tree<M> for $plain {
            fn walk(&self, _: &Path<'_>, _: &mut Visit<'_>) -> Result<()> {
                Ok(())
            }

            fn walk_mut<'a, 's: 'a>(&'a mut self, _: &Path<'_>, _: &mut dyn VisitMut<'a, 's>) -> Result<()> where Self: 's {
                Ok(())
            }

            $(fn $tensor_free() -> bool {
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
        impl<$($generics)*> TensorFree for $plain {}

        impl<$($generics)*> Rebuild<Self> for $plain {
            #[inline]
            fn rebuild(source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
                cx.plain(source, at);
                Ok(Self::clone(source))
            }
        }
    )*};
}
for_plain_types!(cloned);
cloned!([] Box<str>;);

// For a move, references to plain data are fields and no more. As `ToDevice` types of their own they
// would blur the error for a method called on `&Model` where `Model` lacks the derive.
impl<P: TensorFree + ?Sized> Tree<Moves> for &P {
    walks! {
        |self, _at, _visit|
        Ok(()),
        Ok(())
    }

    fn is_tensor_free() -> bool {
        true
    }
}
cloned!(['r, P: TensorFree + ?Sized,] &'r P;);

macro_rules! atomics {
    ($($atomic:ident)*) => {$(
        impl Rebuild<Self> for atomic::$atomic {
            fn rebuild(source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
                cx.plain(source, at);
                Ok(Self::new(source.load(atomic::Ordering::SeqCst)))
            }
        }
    )*};
}
atomics!(AtomicBool AtomicUsize AtomicU32 AtomicU64 AtomicI32 AtomicI64);

impl<A: ?Sized, B: ?Sized> Rebuild<PhantomData<A>> for PhantomData<B> {
    fn rebuild(_: &PhantomData<A>, _: &Path<'_>, _: Context<'_>) -> Result<Self> {
        Ok(Self)
    }
}

/// A model keeps a device to make tensors beside its own, so the field follows a move.
impl Rebuild<Self> for AnyDevice {
    fn rebuild(source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        cx.device(*source, at)
    }
}

impl Rebuild<Self> for tch::Device {
    fn rebuild(source: &Self, at: &Path<'_>, cx: Context<'_>) -> Result<Self> {
        let Ok(now) = AnyDevice::try_from(*source) else { return Ok(*source) };
        cx.policy.device(now, None, at, cx).map(Self::from)
    }
}

impl TensorFree for AnyDevice {}
impl TensorFree for str {}
impl TensorFree for std::path::Path {}
impl TensorFree for std::ffi::OsStr {}
impl<T: TensorFree> TensorFree for [T] {}
impl<T: TensorFree> TensorFree for Vec<T> {}
impl<T: TensorFree> TensorFree for Option<T> {}
impl<T: TensorFree, const N: usize> TensorFree for [T; N] {}
impl<K: TensorFree, V: TensorFree> TensorFree for collections::BTreeMap<K, V> {}
impl<K: TensorFree, V: TensorFree, H> TensorFree for collections::HashMap<K, V, H> {}

macro_rules! inert_tuple {
    ($(($index:tt $a:ident $b:ident))*) => {
        impl<$($a: TensorFree),*> TensorFree for ($($a,)*) {}
    };
}
super::for_tuples!(inert_tuple);
