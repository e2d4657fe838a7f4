//! What a stage takes: references to trees, alone or in tuples and options.

use std::cell::RefCell;
use std::fmt::Debug;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use super::conversion::Conversion;
use super::shared::SharedCopies;
use crate::device::{AnyDevice, Device};
use crate::dtype::DType;
use crate::error::{Error, ErrorKind, Result};
use crate::moves::ToDevice;
use crate::shape::Shape;
use crate::sys::inspect::inspect;
use crate::tensor::Tensor;
use crate::tree::{BatchPolicy, LeafRef, LeafType, Mode, Path, Rebuild};
use crate::tree::{for_tuples, rebuild_with, with_same_tensors};

/// A tree that a stage can keep until the backward pass: any that derives `ToDevice` and borrows nothing.
///
/// It is the bound for code that is generic over a stage's module.
#[diagnostic::on_unimplemented(
    message = "a stage cannot keep `{Self}` for the backward pass",
    note = "it must derive `ToDevice`, be `Send` and hold no reference; in generic code, add the bound `Replayable`"
)]
pub trait Replayable: ToDevice + Rebuild<Self::Erased> {
    /// The same with no device in its type, and so with no replica's lifetime.
    #[doc(hidden)]
    type Erased: Rebuild<Self> + Send + 'static;
}

#[diagnostic::do_not_recommend]
impl<T: ToDevice<On<AnyDevice>: Send + 'static> + Rebuild<T::On<AnyDevice>>> Replayable for T {
    type Erased = T::On<AnyDevice>;
}

/// What a stage's closure gets for these [`Inputs`]: the same, borrowed for `'a`.
pub trait Lend<'a, Outlives = &'a Self> {
    /// That type.
    type Lent;
}

/// The inputs of [`Stage::run`](super::Stage::run).
///
/// | Input | In a stage that has something to do |
/// |---|---|
/// | `&tree`, a tensor, a number | is converted for the call, which must leave it unchanged |
/// | `&mut tree`, such as a cache | is converted and stays so, unless something else has its elements. The call keeps its activations |
/// | an `Option` or a tuple of those | the same for each |
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a stage's input",
    note = "give `&value` or `&mut value` for a type that derives `ToDevice`, or a tuple or `Option` of those"
)]
pub trait Inputs: for<'a> Lend<'a> {
    /// The same values, with no references.
    #[doc(hidden)]
    type Own: Replayable;

    #[doc(hidden)]
    fn lend(&mut self) -> <Self as Lend<'_>>::Lent;

    #[doc(hidden)]
    fn lend_own<'a>(own: &'a mut Self::Own) -> <Self as Lend<'a>>::Lent
    where
        Self: 'a;

    /// Further handles on the tensors. Those of `&mut` inputs have undergone `conversion`.
    #[doc(hidden)]
    fn take(&self, conversion: Conversion, shared: &mut SharedCopies) -> Result<Self::Own>;

    /// Whether `conversion` would move any of the tensors.
    #[doc(hidden)]
    fn must_move(&self, conversion: Conversion) -> Result<bool>;

    /// Replaces the `&mut` inputs.
    #[doc(hidden)]
    fn give_back(&mut self, _own: Self::Own) {}

    #[doc(hidden)]
    fn is_mutable(&self) -> bool {
        false
    }

    /// Adds the inputs that must not change.
    #[doc(hidden)]
    fn add_to(own: &Self::Own, fingerprint: &Fingerprint) -> Result<()> {
        rebuild_with::<_, Self::Own>(own, Some(fingerprint)).map(drop)
    }
}

impl<'a, T> Lend<'a> for &T {
    type Lent = &'a T;
}

impl<T: Replayable> Inputs for &T {
    type Own = T;

    fn lend(&mut self) -> &T {
        self
    }

    fn lend_own<'a>(own: &'a mut T) -> &'a T
    where
        Self: 'a,
    {
        own
    }

    fn take(&self, _: Conversion, _: &mut SharedCopies) -> Result<T> {
        with_same_tensors(*self)
    }

    fn must_move(&self, conversion: Conversion) -> Result<bool> {
        conversion.moves_any(*self)
    }
}

impl<'a, T> Lend<'a> for &mut T {
    type Lent = &'a mut T;
}

impl<T: Replayable> Inputs for &mut T {
    type Own = T;

    fn lend(&mut self) -> &mut T {
        self
    }

    fn lend_own<'a>(own: &'a mut T) -> &'a mut T
    where
        Self: 'a,
    {
        own
    }

    fn take(&self, conversion: Conversion, shared: &mut SharedCopies) -> Result<T> {
        conversion.of_cache(&**self, shared)
    }

    fn must_move(&self, conversion: Conversion) -> Result<bool> {
        conversion.moves_any(&**self)
    }

    fn give_back(&mut self, own: T) {
        **self = own;
    }

    fn is_mutable(&self) -> bool {
        true
    }

    fn add_to(_: &T, _: &Fingerprint) -> Result<()> {
        Ok(())
    }
}

macro_rules! by_value {
    ($([$($generics:tt)*] $type:ty, $copy:expr;)*) => {$(
        impl<$($generics)*> Lend<'_> for $type {
            type Lent = Self;
        }

        impl<$($generics)*> Inputs for $type {
            type Own = Self;

            fn lend(&mut self) -> Self {
                $copy(self)
            }

            fn lend_own<'a>(own: &'a mut Self) -> Self where Self: 'a {
                $copy(own)
            }

            fn take(&self, _: Conversion, _: &mut SharedCopies) -> Result<Self> {
                Ok($copy(self))
            }

            fn must_move(&self, conversion: Conversion) -> Result<bool> {
                conversion.moves_any(self)
            }
        }
    )*};
    ($($plain:ty)*) => { by_value!($([] $plain, <$plain>::clone;)*); };
}
by_value!(() bool usize i32 i64 u32 u64 f32 f64 Mode);
by_value!([S: Shape, T: DType, D: Device] Tensor<S, T, D>, Tensor::alias;);

impl<'a, X: Lend<'a>> Lend<'a> for Option<X> {
    type Lent = Option<X::Lent>;
}

impl<X: Inputs> Inputs for Option<X>
where
    Option<X::Own>: Replayable,
{
    type Own = Option<X::Own>;

    fn lend(&mut self) -> <Self as Lend<'_>>::Lent {
        self.as_mut().map(X::lend)
    }

    fn lend_own<'a>(own: &'a mut Self::Own) -> <Self as Lend<'a>>::Lent
    where
        Self: 'a,
    {
        own.as_mut().map(X::lend_own)
    }

    fn take(&self, conversion: Conversion, shared: &mut SharedCopies) -> Result<Self::Own> {
        self.as_ref().map(|input| input.take(conversion, shared)).transpose()
    }

    fn must_move(&self, conversion: Conversion) -> Result<bool> {
        self.as_ref().map_or(Ok(false), |input| input.must_move(conversion))
    }

    fn give_back(&mut self, own: Self::Own) {
        self.iter_mut().zip(own).for_each(|(input, own)| input.give_back(own));
    }

    fn is_mutable(&self) -> bool {
        self.as_ref().is_some_and(X::is_mutable)
    }

    fn add_to(own: &Self::Own, fingerprint: &Fingerprint) -> Result<()> {
        own.iter().try_for_each(|own| X::add_to(own, fingerprint))
    }
}

macro_rules! tuple {
    ($(($index:tt $x:ident $_:ident))*) => {
        impl<'a, $($x: Lend<'a>),*> Lend<'a> for ($($x,)*) {
            type Lent = ($($x::Lent,)*);
        }

        impl<$($x: Inputs),*> Inputs for ($($x,)*) where ($($x::Own,)*): Replayable {
            type Own = ($($x::Own,)*);

            fn lend(&mut self) -> <Self as Lend<'_>>::Lent {
                ($(self.$index.lend(),)*)
            }

            fn lend_own<'a>(own: &'a mut Self::Own) -> <Self as Lend<'a>>::Lent where Self: 'a {
                ($($x::lend_own(&mut own.$index),)*)
            }

            fn take(&self, conversion: Conversion, shared: &mut SharedCopies) -> Result<Self::Own> {
                Ok(($(self.$index.take(conversion, shared)?,)*))
            }

            fn must_move(&self, conversion: Conversion) -> Result<bool> {
                Ok($(self.$index.must_move(conversion)? ||)* false)
            }

            fn give_back(&mut self, own: Self::Own) {
                $(self.$index.give_back(own.$index);)*
            }

            fn is_mutable(&self) -> bool {
                $(self.$index.is_mutable())||*
            }

            fn add_to(own: &Self::Own, fingerprint: &Fingerprint) -> Result<()> {
                $($x::add_to(&own.$index, fingerprint)?;)*
                Ok(())
            }
        }
    };
}
for_tuples!(tuple);

/// A hash of a value's plain data, and of which tensors it has and how often each was written.
#[derive(Default)]
pub struct Fingerprint(RefCell<DefaultHasher>);

impl BatchPolicy for Fingerprint {
    fn tensor(&self, leaf: LeafRef<'_>, _: &LeafType, _: &Path<'_>) -> Result<tch::Tensor> {
        let meta = inspect(leaf.tch)?;
        (meta.id, meta.version).hash(&mut *self.0.borrow_mut());
        Ok(leaf.tch.shallow_clone())
    }

    fn rows(&self, count: usize, _: bool, _: &Path<'_>) -> Result<Range<usize>> {
        Ok(0..count)
    }

    fn other(&self, value: &dyn Debug, _: bool, _: &Path<'_>) {
        format!("{value:?}").hash(&mut *self.0.borrow_mut());
    }
}

pub(super) fn fingerprint<X: Inputs>(inputs: &X::Own) -> Result<u64> {
    let fingerprint = Fingerprint::default();
    X::add_to(inputs, &fingerprint)?;
    Ok(fingerprint.0.into_inner().finish())
}

pub(super) fn expect_unchanged<X: Inputs>(inputs: &X::Own, before: u64) -> Result<()> {
    if fingerprint::<X>(inputs)? == before {
        return Ok(());
    }
    let message = "the stage has changed an input that it works on a copy of, or must read again: \
                   give that input as `&mut`";
    Err(Error::new(ErrorKind::Invalid, message))
}
